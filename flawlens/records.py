"""What the service adds to a result. The server and the client share these types."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from flawlens.manifest import Thresholds
from flawlens.result import Result, Verdict

FinalVerdict = Literal["pass", "reject"]


# Photos from this station are stored, but send no event, count in no trend and teach no model.
TRIAL_STATION = "(try)"


class Review(BaseModel):
    by: str = Field(examples=["day-shift"])
    at: datetime
    note: str | None
    new_defect: str | None


class Record(Result):
    """A stored inspection as it now stands. After a review, `verdict` is the inspector's."""

    original_verdict: Verdict = Field(description="The model's, before any answer.", examples=["review"])
    original_score: float = Field(examples=[0.58])
    thresholds: Thresholds
    revision: int = Field(description="Rises with each answer or review.", examples=[0])
    review: Review | None
    created_at: datetime
    part: str | None = Field(examples=["A-10442"])
    lot: str | None = Field(examples=["2027-W01"])
    station: str | None = Field(examples=["line-2"])
    captured_at: datetime | None
    size: tuple[int, int] = Field(description="Width and height of the photo.", examples=[[512, 512]])
    has_image: bool = Field(description="False once retention has removed the photo.")


class Summary(BaseModel):
    id: str
    created_at: datetime
    model: str
    version: str
    verdict: Verdict
    original_verdict: Verdict
    score: float
    reason: str | None
    part: str | None
    lot: str | None
    station: str | None
    captured_at: datetime | None
    audit: bool = Field(description="A pass that was drawn for a person to check.")
    reviewed_by: str | None
    revision: int


class Page(BaseModel):
    items: list[Summary]
    next: int | None = Field(description="Send it as `before` to get the next page.")


class LogEntry(BaseModel):
    at: datetime
    actor: str = Field(examples=["day-shift"])
    action: Literal["answer", "review", "reopen"]
    concepts: dict[str, bool | None] = Field(examples=[{"scratch": True}])
    score_before: float
    score_after: float
    verdict_before: Verdict
    verdict_after: Verdict
    model_version: str
    revision: int
    note: str | None
    new_defect: str | None


class ModelState(BaseModel):
    name: str
    version: str
    thresholds: Thresholds
    problem: str | None = Field(description="Why the bundle in the models folder was not taken into use.")


class Problem(BaseModel):
    code: str = Field(examples=["bad_image"])
    message: str = Field(examples=["the image is not a readable JPEG, PNG, BMP, TIFF or WebP file"])


class ErrorBody(BaseModel):
    error: Problem


class BatchItem(BaseModel):
    """One photo's record, or why it has none."""

    file: str | None
    inspection: Record | None = None
    error: Problem | None = None
