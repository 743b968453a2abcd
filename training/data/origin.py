"""The note beside a table of labels which says that a model made it."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from flawlens.bundle import checksum
from flawlens.errors import DataError, first_problem


class Origin(BaseModel):
    labels: Literal["model-labelled"] = "model-labelled"
    model: str
    checksum: str


def _note(table: Path) -> Path:
    return table.with_name(f"{table.stem.casefold()}.origin.json")


def mark_as_model_labelled(table: Path, model: str) -> None:
    origin = Origin(model=model, checksum=checksum(table.read_bytes()))
    _note(table).write_text(origin.model_dump_json(indent=1), encoding="utf-8")


def read_origin(table: Path) -> Origin | None:
    try:
        return Origin.model_validate_json(_note(table).read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError as error:
        raise DataError(f"{_note(table)} is damaged: {first_problem(error)}") from error


def is_untouched(table: Path) -> bool:
    """A table that anyone has edited since the model wrote it holds a person's labels."""
    origin = read_origin(table)
    return origin is not None and origin.checksum == checksum(table.read_bytes())
