"""What the writers and readers of CSV share: cells that are never formulas, and how names match."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

FORMULA_STARTS = ("=", "+", "-", "@")


def fold(name: str) -> str:
    """Names match whatever their letter case, accents' encoding or spacing."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


def as_text(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell


def from_text(cell: str) -> str:
    """Undo `as_text`."""
    return cell[1:] if cell.startswith("'") and as_text(cell[1:]) == cell else cell


def csv_line(cells: Iterable[object]) -> str:
    # Text is always quoted, so a spreadsheet that splits on semicolons still keeps it in one cell.
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow(as_text(cell) for cell in cells)
    return line.getvalue()


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """With the byte-order mark that Excel needs to read UTF-8 if any cell is not ASCII. Never half a file."""
    text, unfinished = "".join(map(csv_line, rows)), path.with_name(f".{path.name}.part")
    unfinished.write_text(text, encoding="ascii" if text.isascii() else "utf-8-sig", newline="")
    unfinished.replace(path)


def write_labels(path: Path, concepts: Sequence[str], labels: Mapping[str, Mapping[str, bool]]) -> None:
    """A concepts.csv. What nobody has labelled stays empty."""
    cells = ([image, *(int(row[c]) if c in row else None for c in concepts)] for image, row in labels.items())
    write_csv(path, [["image", *concepts], *cells])
