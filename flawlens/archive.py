"""A bundle as one zip file, to send to a server or fetch from one."""

import io
import zipfile
from pathlib import Path
from typing import IO

from flawlens.bundle import MANIFEST, Bundle, assemble_bundle
from flawlens.errors import BundleError

MAX_UNPACKED_BYTES = 1_000_000_000


def zip_bundle(bundle: Bundle) -> bytes:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr(MANIFEST, bundle.manifest_bytes)
        for name in bundle.manifest.checksums:
            files.writestr(name, bundle.read(name))
    return archive.getvalue()


def unzip_bundle(archive: IO[bytes], folder: Path) -> Bundle:
    """Only the files that the manifest names are taken, and it can name none outside the folder."""
    try:
        with zipfile.ZipFile(archive) as files:
            if sum(entry.file_size for entry in files.infolist()) > MAX_UNPACKED_BYTES:
                raise BundleError(f"The bundle would unpack to more than {MAX_UNPACKED_BYTES:,} bytes")
            return assemble_bundle(folder, files.read)
    except (OSError, BundleError):
        raise
    except Exception as error:  # zipfile and its decompressors raise many types
        raise BundleError(f"This is not a zip file of a bundle's contents: {error}") from error
