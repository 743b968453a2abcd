"""Progress and tables in the terminal."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO, TypeVar

T = TypeVar("T")


def show_progress(items: Iterable[T], stage: str, total: int) -> Iterator[T]:
    """A bar in a terminal, and one line for each stage in a log."""
    if not sys.stderr.isatty():
        print(f"{stage}...", file=sys.stderr, flush=True)
        return iter(items)
    from rich.console import Console
    from rich.progress import track

    return iter(track(items, f"{stage:<24}", total=total, console=Console(stderr=True), transient=True))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], out: TextIO | None = None) -> None:
    """Plain Markdown, which reads well in a terminal and can be pasted into a document."""
    lines = [[_printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print(f"| {' | '.join(map(str.ljust, line, widths))} |", file=out)


def _printable(text: str) -> str:
    """A file's name must not be able to steer the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)
