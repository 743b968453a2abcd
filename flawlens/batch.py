"""Inspecting many files, in jobs that can be sent to another process."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from flawlens.errors import BundleError, ImageError
from flawlens.images import decode
from flawlens.inspector import Inspector
from flawlens.result import Result


@lru_cache(1)
def _load(bundle: Path, provider: str, threads: int | None, version: str) -> Inspector:
    inspector = Inspector(bundle, threads=threads, provider=provider)
    if inspector.bundle.version != version:
        raise BundleError(f"{bundle} is not the same on every machine, or has changed during this run")
    return inspector


@dataclass(frozen=True)
class BatchJob:
    bundle: Path
    version: str
    provider: str
    threads: int | None
    start: Path  # what relative paths are relative to
    overlays: Path | None
    common: str  # the folder that holds all the files

    @property
    def inspector(self) -> Inspector:
        """Loaded once in each process."""
        return _load(self.bundle, self.provider, self.threads, self.version)

    def __call__(self, files: Sequence[Path]) -> list[tuple[str, Result | str]]:
        """Each file's result, or why it has none."""
        return [(str(file), self._inspect(file)) for file in files]

    def _inspect(self, file: Path) -> Result | str:
        inspector = self.inspector
        try:
            photo = decode(file if self.start == Path.cwd() else self.start / file)
        except ImageError as error:
            return str(error)
        inspection = inspector.inspect_photo(photo)
        if self.overlays:  # subfolders and suffixes are kept, so equal names do not overwrite each other
            name = os.path.relpath(self.start / file, self.common).replace("..", "_")
            target = self.start / self.overlays / f"{name}.overlay.jpg"
            target.parent.mkdir(parents=True, exist_ok=True)
            inspection.overlay(photo).save(target, quality=90)
        return inspection.result
