"""The schema of a bundle's manifest.json."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, PositiveInt, model_validator

# An adapted bundle has the second, since a server that knows only the first would put it live unchecked.
FORMAT_VERSION, ADAPTED_FORMAT_VERSION = 1, 2
OTHER = "other"
RESERVED_NAMES = ("", OTHER, "image")  # the last is the key column of concepts.csv
OTHER_DESCRIPTION = "Something else looks wrong"

# No part may start with a dot, so a manifest cannot point outside its folder.
BundlePath = Annotated[str, Field(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")]
Rate = Annotated[float, Field(ge=0, le=1)]
Size = tuple[PositiveInt, PositiveInt]  # width, height
Box = tuple[int, int, int, int]
ConceptKind = Literal["defect", "normal"]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Geometry(Section):
    """The region of interest is resized to `frame`, and the networks see that in overlapping tiles."""

    frame: Size
    tile: Size
    region: tuple[Rate, Rate, Rate, Rate] = Field((0, 0, 1, 1), description="As shares of the photo's size.")
    ignore: BundlePath | None = Field(None, description="A mask of the frame's size; white is not inspected.")

    def region_box(self, size: Size) -> Box:
        """Left, top, right and bottom in a photo of this size; never empty."""
        left, top, right, bottom = (round(share * size[i % 2]) for i, share in enumerate(self.region))
        left, top = min(left, size[0] - 1), min(top, size[1] - 1)
        return left, top, max(right, left + 1), max(bottom, top + 1)


class Concept(Section):
    name: str = Field(min_length=1)
    description: str
    kind: ConceptKind
    slope: float = Field(gt=0, description="The probability is sigmoid(slope * logit + bias).")
    bias: float
    low: float = Field(description="An answer of 'absent' lowers the logit to at most this.")
    high: float = Field(description="An answer of 'present' raises the logit to at least this.")
    usual_peak: float = Field(description="Heatmaps are transparent below this value of the concept's map.")
    examples: tuple[BundlePath, ...] = ()


class Thresholds(Section):
    """A score above `review` holds the part, and one above `reject` rejects it."""

    review: Rate
    reject: Rate

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.review > self.reject:
            raise ValueError("the review threshold must not be above the reject threshold")
        return self


class Calibration(Section):
    """What the thresholds promise for good parts that resemble the held-out ones."""

    good_parts: int
    false_reject_rate: Rate
    hold_rate: Rate
    median_score: Rate


class FrameLimits(Section):
    min_sensor_bits: int | None = Field(None, description="Of the training photos that had more than 8 bits.")
    min_aspect: float
    max_aspect: float
    min_brightness: float
    max_brightness: float
    max_clipped: float
    min_contrast: float
    min_sharpness: float
    max_unfamiliarity: float


class Provenance(Section):
    recipe: str
    backbone: str
    precision: Literal["float32", "int8"]
    good_photos: int
    defect_photos: dict[str, int]
    synthetic_photos: dict[str, int] = {}
    labelled_by_model: str | None = Field(None, description="The model that made the concept labels, if one did.")
    settings: dict[str, JsonValue]
    measured: dict[str, float]


class Product(Section):
    name: str = Field(description="The word that its photos voted for, or the name that a person admitted it under.")
    good_photos: int
    held_out: int
    reference: BundlePath | None = None


class Figures(Section):
    """One version on the known parts, at its own thresholds."""

    good_held: int
    good_rejected: int
    defects_held: int
    auroc: float | None
    visual_auroc: float | None


class Adaptation(Section):
    parent: str = Field(description="The version that this one was adapted from.")
    unlabelled_parts: int
    confirmed_good: int
    confirmed_defective: int
    admitted: tuple[str, ...]
    checked_good: int
    checked_defects: int
    before: Figures
    after: Figures
    finding: Literal["no worse", "worse", "unchecked"]
    because: str
    auroc_lost: tuple[float, ...] = Field((), description="By product, over all the steps since it last stood higher.")
    allowed_live: bool = Field(description="Whether the user let it go live by itself, if it is no worse.")

    @property
    def may_go_live(self) -> bool:
        return self.allowed_live and self.finding == "no worse"


class Manifest(Section):
    format_version: int = FORMAT_VERSION
    input: Geometry
    concepts: tuple[Concept, ...] = Field(description="In the order of the logits. `other` is the last.")
    thresholds: Thresholds
    calibration: Calibration
    frame: FrameLimits
    references: tuple[BundlePath, ...]
    training: Provenance
    products: tuple[Product, ...] = Field((), description="Empty for a model of one product.")
    adaptation: Adaptation | None = None
    checksums: dict[BundlePath, str]

    @property
    def pictures(self) -> list[str]:
        examples = (file for concept in self.concepts for file in concept.examples)
        return [*self.references, *examples, *(product.reference for product in self.products if product.reference)]

    @model_validator(mode="after")
    def _concepts_are_well_formed(self) -> Self:
        names = [concept.name for concept in self.concepts]
        if names[-1:] != [OTHER] or len(set(names)) != len(names):
            raise ValueError(f"concept names must differ, and the last must be '{OTHER}'")
        return self
