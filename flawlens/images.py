"""The one way from a file to a picture, for training, the command line and the server."""

import io
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from flawlens.errors import ImageError, ImageTooLargeError

FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP")
SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp"})
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
MAX_PIXELS = 80_000_000
SENSOR_BITS = "sensor_bits"  # in the `info` of a picture that came from a 16-bit file
SENSOR_DEPTHS = (8, 10, 12, 14, 16)
OTHER_BYTE_ORDER = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B" if sys.byteorder == "little" else ";16L"}

Pixels = NDArray[np.uint8]
ImageSource = str | os.PathLike[str] | bytes | Image.Image | NDArray[np.uint8] | NDArray[np.uint16]


def is_hidden(path: Path) -> bool:
    """Besides dot files: the folders in which systems keep thumbnails and deleted files."""
    return path.name.startswith(".") or path.name in SYSTEM_FOLDERS


def find_images(folder: Path) -> list[Path]:
    """Every image below a folder, in a fixed order. Hidden files and folders are left out."""
    return sorted(path for path in visible_files(folder) if path.suffix.lower() in SUFFIXES)


def visible_files(folder: Path) -> Iterator[Path]:
    for entry in folder.iterdir():
        if is_hidden(entry):
            continue
        if entry.is_dir():
            yield from visible_files(entry)
        else:
            yield entry


def expand_folders(paths: Iterable[Path]) -> list[Path]:
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise ImageError(f"{path}: no such file or folder")
        found = find_images(path) if path.is_dir() else [path]
        if not found:
            raise ImageError(f"{path}: this folder holds no images")
        files += found
    return files


def decode(source: ImageSource) -> Image.Image:
    """Return the upright picture as 8-bit grey or RGB."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"
    try:
        return _decode(source, name)
    except ImageError:
        raise
    except UnidentifiedImageError as error:
        raise ImageError(f"{name} is not a readable JPEG, PNG, BMP, TIFF or WebP file") from error
    except Image.DecompressionBombError as error:
        raise ImageTooLargeError(f"{name} has more than {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Pillow's parsers raise many types on damaged files
        raise ImageError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}") from error


def _decode(source: ImageSource, name: str) -> Image.Image:
    if isinstance(source, np.ndarray):
        return _to_grey_or_rgb(_from_deep(source) if source.dtype == np.uint16 else Image.fromarray(source))
    if isinstance(source, Image.Image):
        return _to_grey_or_rgb(ImageOps.exif_transpose(source))
    with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
        opened = Image.open(file, formats=FORMATS)
        if opened.width * opened.height > MAX_PIXELS:
            raise ImageTooLargeError(
                f"{name} is {opened.width}x{opened.height}, which is more than {MAX_PIXELS:,} pixels"
            )
        _refuse_several_pictures(opened)
        is_deep = opened.mode in ("RGB", "RGBA") and any(";16" in str(tile.args) for tile in opened.tile)
        image = _load_deep_colour(opened, file) if is_deep else opened
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    return _to_grey_or_rgb(image)


def _refuse_several_pictures(image: ImageFile) -> None:
    """Only the first would be inspected. A smaller second one is a thumbnail, as are a camera JPEG's extras."""
    if image.format != "MPO" and getattr(image, "is_animated", False):
        size = image.size
        image.seek(1)
        if image.width * image.height >= size[0] * size[1]:
            raise ValueError("it holds several pictures; save each as a file of its own")
        image.seek(0)


def _load_deep_colour(image: ImageFile, file: BinaryIO) -> Image.Image:
    """Pillow keeps only the high byte of 16-bit colour, which turns 10- and 12-bit data black.

    Decoding again with the byte order swapped gives the low bytes.
    """
    swapped = Image.open(file, formats=FORMATS)
    tiles = []
    for tile in swapped.tile:
        layout, *options = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if str(layout)[-4:] not in OTHER_BYTE_ORDER:
            return image
        tiles.append(tile._replace(args=(str(layout)[:-4] + OTHER_BYTE_ORDER[str(layout)[-4:]], *options)))
    high = np.asarray(image.convert("RGB"))
    if high.max() >= 1 << (SENSOR_DEPTHS[-2] - 8):
        image.info[SENSOR_BITS] = SENSOR_DEPTHS[-1]
        return image
    swapped.tile = tiles
    picture = _from_deep(high.astype(np.uint16) << 8 | np.asarray(swapped.convert("RGB")))
    picture.info["exif"] = image.getexif().tobytes()
    return picture


def encode_bare(picture: Image.Image, longest_side: int, kind: str, **options: int) -> bytes:
    """Pixels only, with no metadata, for a picture that leaves this machine."""
    bare, buffer = Image.fromarray(np.asarray(picture)), io.BytesIO()
    bare.thumbnail((longest_side, longest_side))
    bare.save(buffer, kind, **options)
    return buffer.getvalue()


def file_suffix(content: bytes) -> str:
    """By the content, since a file's name may say otherwise."""
    kind = Image.open(io.BytesIO(content), formats=FORMATS).format or ""
    return ".jpg" if kind in ("JPEG", "MPO") else f".{kind.lower()}"


def _to_grey_or_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("L", "RGB"):
        return image
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed white level; save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        return _from_deep(np.asarray(image))
    return image.convert("RGB")


def _from_deep(values: NDArray[np.integer]) -> Image.Image:
    """Cameras put 10 to 14 bits in a 16-bit file without saying so; the brightest value tells which."""
    used_bits = int(values.max()).bit_length()
    if used_bits > SENSOR_DEPTHS[-1] or values.min() < 0:
        raise ValueError("its pixel values do not fit in 16 bits")
    depth = next(depth for depth in SENSOR_DEPTHS if depth >= used_bits)
    picture = Image.fromarray((values >> (depth - 8)).astype(np.uint8))
    picture.info[SENSOR_BITS] = depth
    return picture
