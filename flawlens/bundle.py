"""Reading and writing a bundle folder, whole or not at all."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from flawlens.durable import staging_folder, sync_folder, write_synced
from flawlens.errors import BundleError, first_problem
from flawlens.manifest import ADAPTED_FORMAT_VERSION, FORMAT_VERSION, Manifest

MANIFEST = "manifest.json"
EXTRACTOR = "extractor.onnx"
PREDICTOR = "predictor.onnx"
WEIGHTS = "weights.safetensors"
IGNORE_MASK = "ignore.png"
FINGERPRINTS = "fingerprints.txt"
EXAMPLES = "examples"
REFERENCE = "reference.zip"
OWN_NAMES = (MANIFEST, EXTRACTOR, PREDICTOR, WEIGHTS, IGNORE_MASK, FINGERPRINTS, EXAMPLES, REFERENCE)


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BundleError(f"{path} cannot be read: {error.strerror}") from error


class _FormatHeader(BaseModel):
    format_version: int


def parse_manifest(content: bytes, path: Path | str) -> Manifest:
    try:
        found = _FormatHeader.model_validate_json(content).format_version
        if found not in (FORMAT_VERSION, ADAPTED_FORMAT_VERSION):
            raise BundleError(
                f"{path} has format version {found}, and this Flawlens reads up to {ADAPTED_FORMAT_VERSION}: upgrade it"
            )
        return Manifest.model_validate_json(content)
    except ValidationError as error:
        raise BundleError(f"{path} is damaged: {first_problem(error)}") from error


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    manifest_bytes: bytes

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Read the manifest and check every file against it."""
        path = folder / MANIFEST
        if not folder.is_dir():
            raise BundleError(f"{folder}: no such bundle folder")
        if os.access(folder, os.X_OK) and not path.is_file():
            raise BundleError(f"{folder} is not a bundle: it has no {MANIFEST}")
        content = _read(path)
        bundle = cls(folder, parse_manifest(content, path), content)
        for name in {EXTRACTOR, PREDICTOR, *bundle.manifest.checksums}:
            bundle.read(name)
        return bundle

    @property
    def version(self) -> str:
        """The manifest holds every file's checksum, so its own names the whole bundle."""
        return checksum(self.manifest_bytes)[:16]

    def read(self, name: str) -> bytes:
        path = self.folder / name
        content = _read(path)
        if checksum(content) != self.manifest.checksums.get(name):
            raise BundleError(f"{path} is damaged: its checksum differs from the one in {MANIFEST}")
        return content

    def copy_to(self, folder: Path) -> None:
        files = {name: self.read(name) for name in self.manifest.checksums}
        _publish(folder, {**files, MANIFEST: self.manifest_bytes})


def write_bundle(folder: Path, manifest: Manifest, files: Mapping[str, bytes]) -> Bundle:
    """Write `files` and a manifest that carries their checksums."""
    checksums = {name: checksum(content) for name, content in sorted(files.items())}
    manifest_json = manifest.model_copy(update={"checksums": checksums}).model_dump_json(indent=2)
    _publish(folder, {**files, MANIFEST: manifest_json.encode()})
    return Bundle.open(folder)


def assemble_bundle(folder: Path, fetch: Callable[[str], bytes]) -> Bundle:
    """Write a bundle whose files come from elsewhere, by their names."""
    content = fetch(MANIFEST)
    _publish(folder, {**{name: fetch(name) for name in parse_manifest(content, MANIFEST).checksums}, MANIFEST: content})
    return Bundle.open(folder)


def check_destination(folder: Path) -> None:
    """Refuse a place where writing a bundle would fail, or would replace something that is not one."""
    if folder.exists() and not folder.is_dir():
        raise BundleError(f"{folder} is a file; a bundle needs a folder")
    is_bundle = (folder / MANIFEST).is_file() and any(folder.glob("*.onnx"))
    if folder.is_dir() and any(folder.iterdir()) and not is_bundle:
        raise BundleError(f"{folder} holds other files and is not a bundle; choose a new or empty folder")
    staging_folder(folder).rmdir()


def _publish(folder: Path, files: Mapping[str, bytes]) -> None:
    check_destination(folder)
    folder = folder.resolve()
    staging = staging_folder(folder)
    retired = staging.with_name(f"{staging.name}.old")
    try:
        if folder.exists():
            _copy_users_files(folder, staging)
        for name, content in files.items():
            write_synced(staging / name, content)
        if folder.exists():
            folder.rename(retired)
        staging.rename(folder)
        sync_folder(folder.parent)
    except BaseException:
        if retired.exists() and not folder.exists():
            retired.rename(folder)
        shutil.rmtree(staging, ignore_errors=True)
        raise
    shutil.rmtree(retired, ignore_errors=True)


def _copy_users_files(old: Path, new: Path) -> None:
    """Notes or reports that someone kept inside the old bundle survive retraining."""

    def ours(directory: str, _names: list[str]) -> Iterable[str]:
        return OWN_NAMES if Path(directory) == old else ()

    shutil.copytree(old, new, ignore=ours, dirs_exist_ok=True)
