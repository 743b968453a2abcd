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


def _read(note: Path) -> Origin:
    try:
        return Origin.model_validate_json(note.read_bytes())
    except ValidationError as error:
        raise DataError(f"{note} is damaged: {first_problem(error)}") from error


def sole_author(table: Path) -> str | None:
    """The model that wrote exactly this table, under whatever name. An edited table holds a person's labels."""
    content = checksum(table.read_bytes())
    return next((o.model for o in map(_read, table.parent.glob("*.origin.json")) if o.checksum == content), None)


def labelled_by_model(table: Path) -> str | None:
    return sole_author(table) or (f"{_read(_note(table)).model}, then edited" if _note(table).is_file() else None)
