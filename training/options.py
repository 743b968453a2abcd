"""What a user may set for one training run. This module is light, so bad input fails before torch loads."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from flawlens.errors import DataError, first_problem
from flawlens.manifest import Box

DEFAULT_BACKBONE = "timm/mobilenetv2_100.ra_in1k"
LARGE_BACKBONE = "timm/vit_small_patch14_dinov2.lvd142m"

Recipe = Literal["default", "paper"]
Paradigm = Literal["joint", "sequential", "independent"]


class TrainOptions(BaseModel):
    """None leaves a value to the recipe. docs/training.md describes each field."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    recipe: Recipe = "default"
    seed: int = Field(0, ge=0, lt=2**32)
    backbone: str = DEFAULT_BACKBONE
    text_model: str | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "float32"] = "auto"

    false_reject_rate: float = Field(0.01, gt=0, lt=1)
    hold_rate: float = Field(0.05, gt=0, lt=1)

    size: int | None = Field(None, ge=128, le=1024)
    smallest_defect: float = Field(20, ge=1)
    region: Box | None = None
    ignore: Path | None = None

    paradigm: Paradigm | None = None
    concept_weight: float = Field(0.55, ge=0)
    learning_rate: float | None = Field(None, gt=0)
    batch_size: int | None = Field(None, ge=2)
    optimizer: Literal["adam", "sgd"] = "adam"
    epochs: int = Field(100, ge=1)
    pretrain_on: Path | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.hold_rate < self.false_reject_rate:
            raise ValueError("the hold rate counts rejects too, so it cannot be below the false-reject rate")
        if self.recipe != "paper" and (self.pretrain_on or self.epochs != 100):
            raise ValueError("epochs and pretrain_on belong to the paper recipe")
        return self

    def anchored(self) -> Self:
        """With absolute paths, for a process that starts in another folder."""
        paths = {name: getattr(self, name) for name in ("ignore", "pretrain_on", "backbone", "text_model")}
        found = {
            name: type(path)(Path(path).absolute()) for name, path in paths.items() if path and Path(path).exists()
        }
        return self.model_copy(update=found)


def load_options(config: Path | None = None, **given: Any) -> TrainOptions:
    """Options from a JSON file, such as `flawlens tune` writes, under those given on the command line."""
    try:
        stored = TrainOptions.model_validate_json(config.read_text("utf-8-sig")) if config else TrainOptions()
    except (ValidationError, UnicodeDecodeError) as error:
        cause = first_problem(error) if isinstance(error, ValidationError) else "it is not UTF-8 text"
        raise DataError(f"{config}: {cause}") from error
    try:
        return TrainOptions(**dict(stored) | {name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        raise DataError(f"Bad option: {first_problem(error)}") from error
