"""Watching the models folder for new bundles."""

import logging
from contextlib import suppress
from pathlib import Path

from app.refusals import ConflictError, NotFoundError
from app.registry import Registry
from flawlens.bundle import Bundle
from flawlens.errors import BundleError

logger = logging.getLogger(__name__)

FOLDER_ACTOR = "(models folder)"


class ModelsFolder:
    def __init__(self, folder: Path, registry: Registry) -> None:
        self._folder, self._registry = folder, registry
        self._stamps: dict[str, object] = {}

    def scan(self) -> None:
        """Take up each folder that is new or has changed. A bad one is reported, and the old version runs on."""
        for folder in sorted(self._folder.glob("[!.]*/")):
            stamp = _stamp(folder)
            if stamp and stamp != self._stamps.get(folder.name):
                with suppress(ConflictError):  # another replica was first; the next scan looks again
                    try:
                        self.reload(folder.name, asked=False)
                    except BundleError as error:
                        logger.error("bundle refused", extra={"model": folder.name, "cause": str(error)})
                    self._stamps[folder.name] = stamp
        self._registry.sync(retry=True)

    def reload(self, name: str, asked: bool = True) -> None:
        folder = next((path for path in self._folder.glob("[!.]*/") if path.name == name), None)
        if folder is None:
            raise NotFoundError(f"The models folder has no '{name}'.")
        try:
            self._registry.take_up(name, Bundle.open(folder), FOLDER_ACTOR, in_folder=True, asked=asked)
            self._registry.folder_problems.pop(name, None)
        except BundleError as error:
            self._registry.folder_problems[name] = str(error)
            raise


def _stamp(folder: Path) -> object:
    """Covers every file, so that a bundle caught halfway through a copy is tried again."""
    try:
        files = sorted((str(path), path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*"))
    except OSError as error:  # it is being replaced, or may not be read
        return None if isinstance(error, FileNotFoundError) else str(error)
    return files
