"""Where photos and bundles are kept: a local folder, or an S3-compatible bucket."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Protocol

from flawlens.durable import write_synced


class Files(Protocol):
    """Names have forward slashes. Every failure is an OSError."""

    def put(self, name: str, content: bytes) -> None:
        """Returns once the file would survive a power cut."""

    def get(self, name: str) -> bytes: ...

    def remove(self, name: str) -> None: ...


class Folder:
    """Storage libraries do not sync what they write to a local disk."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, name: str, content: bytes) -> None:
        try:
            write_synced(self._root / name, content)
        except OSError:
            self.remove(name)
            raise

    def get(self, name: str) -> bytes:
        return (self._root / name).read_bytes()

    def remove(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)


class Bucket:
    """The endpoint and the credentials come from the usual AWS_ variables."""

    def __init__(self, url: str, timeout_seconds: float) -> None:
        from obstore.store import S3Store

        with _as_os_error():
            retries = timedelta(seconds=timeout_seconds)
            self._store = S3Store.from_url(url, retry_config={"max_retries": 3, "retry_timeout": retries})

    def put(self, name: str, content: bytes) -> None:
        with _as_os_error():
            self._store.put(name, content, use_multipart=False)

    def get(self, name: str) -> bytes:
        with _as_os_error():
            return bytes(self._store.get(name).bytes())

    def remove(self, name: str) -> None:
        with _as_os_error():
            self._store.delete(name)


@contextmanager
def _as_os_error() -> Iterator[None]:
    from obstore.exceptions import BaseError

    try:
        yield
    except (BaseError, FileNotFoundError) as error:
        kind = errno.ENOENT if isinstance(error, FileNotFoundError) else errno.EIO
        raise OSError(kind, f"the object store: {str(error).splitlines()[0][:300]}") from error
