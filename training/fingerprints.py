"""Knowing photos by content: those that a bundle was made from, and those behind a stored result."""

from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from flawlens.bundle import FINGERPRINTS, Bundle, checksum
from flawlens.errors import ImageError
from training.data.samples import Dataset
from training.options import TrainOptions


def fingerprint(photo: Path) -> str:
    try:
        return checksum(photo.read_bytes())[:16]
    except OSError as error:
        raise ImageError(f"{photo} cannot be read: {error.strerror}") from error


def fingerprints_file(fingerprints: Iterable[str]) -> bytes:
    return "\n".join(sorted(fingerprints)).encode()


def trained_fingerprints(bundle: Bundle) -> set[str]:
    return set(bundle.read(FINGERPRINTS).decode().split())


def run_stamp(dataset: Dataset, options: TrainOptions) -> str:
    """Changed options, photos or labels give a new name, so a stale result is never reused."""
    photos = [
        (
            fingerprint(s.path),
            s.kind,
            sorted(s.concepts.items()),
            s.group.removeprefix(str(dataset.root)),
            bool(s.mask),
        )
        for s in (*dataset.train, *dataset.test)
    ]
    return checksum(
        repr((version("flawlens"), options.model_dump_json(), dataset.concepts, len(dataset.train), photos)).encode()
    )[:8]
