"""Requests, and the responses that only the server needs."""

from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field, StrictBool, model_validator

from flawlens.manifest import Manifest, Thresholds
from flawlens.records import FinalVerdict, ModelState, Summary
from flawlens.result import Verdict

Role = Literal["line", "inspector", "admin"]
MAX_INTEGER = 2**53


def _in_utc(moment: datetime) -> datetime:
    if not 1970 <= moment.year < 9999:
        raise ValueError("the year must lie between 1970 and 9998")
    return moment.astimezone(UTC)


Label = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]+$")]
Moment = Annotated[AwareDatetime, AfterValidator(_in_utc)]
Hours = Annotated[int, Field(ge=1, le=24 * 366)]
Revision = Annotated[
    int | None,
    Field(ge=0, description="The revision that you saw. It is needed to change another person's answer."),
]


class Request(BaseModel):
    """A misspelt field is an error, never a value that is dropped unnoticed."""

    model_config = ConfigDict(extra="forbid")


class PartDetails(Request):
    part: Label | None = None
    lot: Label | None = None
    station: Label | None = None
    captured_at: Moment | None = Field(None, description="ISO 8601, with a time zone.")


class InterventionRequest(Request):
    concepts: dict[Label, StrictBool | None] = Field(
        min_length=1, description="`null` takes an answer back.", examples=[{"crack": True}]
    )
    revision: Revision = None


class ReviewRequest(Request):
    verdict: FinalVerdict
    note: Annotated[str, Field(max_length=2000)] | None = None
    new_defect: Label | None = Field(None, description="Names a defect that the model has no concept for.")
    revision: Revision = None


class ReopenRequest(Request):
    revision: Revision = None


class Filters(Request):
    @model_validator(mode="before")
    @classmethod
    def _empty_means_any(cls, given: dict[str, object]) -> dict[str, object]:
        return {name: value for name, value in given.items() if value != ""}

    model: Label | None = None
    verdict: Verdict | None = None
    concept: Label | None = Field(None, description="Held parts that show this defect concept.")
    part: Label | None = None
    lot: Label | None = None
    station: Label | None = None
    reviewed: bool | None = None
    since: Moment | None = Field(None, description="Received at or after this time.")
    until: Moment | None = None
    captured_since: Moment | None = None
    captured_until: Moment | None = None


class Search(Filters):
    before: int | None = Field(None, ge=0, le=MAX_INTEGER)
    limit: int = Field(50, ge=1, le=500)


class Queue(BaseModel):
    items: list[Summary]
    waiting: int = Field(description="Counted up to 1,000.")


class KeyRequest(Request):
    name: str = Field(max_length=64, pattern=r"^\w([\w .@-]*\w)?$", examples=["line-2"])
    role: Role


class NewKey(BaseModel):
    name: str
    role: Role
    key: str = Field(description="Shown this once.")


class KeyInfo(BaseModel):
    name: str
    role: Role
    created_at: datetime
    revoked_at: datetime | None


class VersionInfo(BaseModel):
    version: str
    added_at: datetime
    manifest: Manifest
    was_served: bool = Field(description="False for a candidate that has never been live.")


class ModelChange(BaseModel):
    at: datetime
    actor: str
    action: Literal["load", "activate", "rollback", "thresholds", "retire", "propose"]
    version: str
    review_threshold: float
    reject_threshold: float

    @property
    def thresholds(self) -> Thresholds:
        return Thresholds(review=self.review_threshold, reject=self.reject_threshold)


class ModelDetail(ModelState):
    versions: list[VersionInfo]
    changes: list[ModelChange] = Field(description="Newest first.")


class ThresholdRequest(Thresholds):
    model_config = ConfigDict(extra="forbid")

    version: Label | None = Field(None, description="The version that they are meant for. Another live one is a 409.")


class ActivationRequest(Request):
    version: Label
