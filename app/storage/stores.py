"""One installation's database, photos and bundles."""

import threading
import time
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Self

from app.settings import Settings
from app.storage.database import Database, Postgres, Sqlite
from app.storage.files import Bucket, Files, Folder
from flawlens.bundle import MANIFEST, Bundle, assemble_bundle, parse_manifest
from flawlens.errors import BundleError
from flawlens.manifest import Manifest

CACHED_VERSIONS = 64
WRITABLE_SECONDS = 1


class PhotoStore:
    """Uploaded photos, kept as they came."""

    def __init__(self, files: Files) -> None:
        self._files = files

    @staticmethod
    def name(inspection_id: str, at: datetime, suffix: str) -> str:
        return f"{at:%Y-%m-%d/%H}/{inspection_id}{suffix}"

    def put(self, name: str, content: bytes) -> None:
        self._files.put(f"images/{name}", content)

    def get(self, name: str) -> bytes:
        return self._files.get(f"images/{name}")

    def remove(self, name: str) -> None:
        self._files.remove(f"images/{name}")


class BundleStore:
    """The server's own copy of each version. With a bucket, the local folder is only a cache of it."""

    def __init__(self, data: Path, bucket: Files | None) -> None:
        self._folder, self._bucket = data / "bundles", bucket
        self._writing = threading.Lock()
        self.open = lru_cache(CACHED_VERSIONS)(self._open)
        self.manifest = lru_cache(4096)(self._manifest)

    def keep(self, bundle: Bundle, upload: bool) -> None:
        if self._bucket and upload:
            for name in bundle.manifest.checksums:
                self._bucket.put(f"bundles/{bundle.version}/{name}", bundle.read(name))
            self._bucket.put(f"bundles/{bundle.version}/{MANIFEST}", bundle.manifest_bytes)
        with self._writing:
            try:
                Bundle.open(self._folder / bundle.version)
            except BundleError:
                bundle.copy_to(self._folder / bundle.version)

    def _manifest(self, version: str) -> Manifest:
        name = f"bundles/{version}/{MANIFEST}"
        return parse_manifest((self._bucket or Folder(self._folder.parent)).get(name), name)

    def _open(self, version: str) -> Bundle:
        with self._writing:
            try:
                return Bundle.open(self._folder / version)
            except BundleError:
                if not (bucket := self._bucket):
                    raise
                return assemble_bundle(self._folder / version, lambda name: bucket.get(f"bundles/{version}/{name}"))


@dataclass
class Stores:
    database: Database
    photos: PhotoStore
    bundles: BundleStore
    bucket: Bucket | None = None
    _writable_until: float = 0

    @classmethod
    def open(cls, settings: Settings) -> Self:
        settings.data.mkdir(parents=True, exist_ok=True, mode=0o700)
        patience, url = settings.database_timeout_seconds, settings.database_url
        database = Postgres(url.get_secret_value(), patience) if url else Sqlite(settings.data, patience)
        bucket = Bucket(settings.store_url, patience) if settings.store_url else None
        return cls(database, PhotoStore(bucket or Folder(settings.data)), BundleStore(settings.data, bucket), bucket)

    def check_writable(self) -> None:
        """Anyone may ask, so with shared storage a good answer stands for a moment."""
        if self.bucket and time.monotonic() < self._writable_until:
            return
        if self.bucket:
            self.bucket.put("ready", b"")
        with self.database.write():
            self._writable_until = time.monotonic() + WRITABLE_SECONDS

    @classmethod
    def local(cls, data: Path) -> Self:
        return cls(Sqlite(data), PhotoStore(Folder(data)), BundleStore(data, None))
