"""The frame check: is this a usable photo of the right product? It stands outside the score."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from flawlens.images import SENSOR_BITS, Pixels
from flawlens.manifest import FrameLimits

CLIPPED_LEVEL = 250


@dataclass(frozen=True)
class FrameStatistics:
    sensor_bits: int | None
    aspect: float
    brightness: float
    clipped: float
    contrast: float
    sharpness: float


def measure_frame(pixels: Pixels, photo: Image.Image) -> FrameStatistics:
    """Contrast and sharpness are relative to brightness, so that exposure does not move them."""
    grey = pixels[..., 0].astype(np.int16) + pixels[..., 1] + pixels[..., 2]
    sample = grey[::3, ::3]
    level = float(sample.mean())
    across = np.abs(np.diff(grey[::3], n=2, axis=1)).mean()
    down = np.abs(np.diff(grey[:, ::3], n=2, axis=0)).mean()
    return FrameStatistics(
        sensor_bits=photo.info.get(SENSOR_BITS),
        aspect=photo.width / photo.height,
        brightness=level / 3,
        clipped=float((sample >= 3 * CLIPPED_LEVEL).mean()),
        contrast=float(sample.std()) / (level + 1),
        sharpness=float(across + down) / (level + 1),
    )


def frame_problem(frame: FrameStatistics, unfamiliarity: float, limits: FrameLimits) -> str | None:
    """The reason to hold this frame, or None. Each test is written so that NaN fails it."""
    # Decoding scales a 16-bit file by the bits that it uses, which would hide a frame that is far too dark.
    lacks_bits = frame.sensor_bits and frame.sensor_bits < (limits.min_sensor_bits or 0)
    tests = (
        (not lacks_bits, "The photo is far too dark, or uses fewer bits than the training photos."),
        (frame.brightness >= limits.min_brightness, "The photo is black or far too dark."),
        (
            frame.brightness <= limits.max_brightness and frame.clipped <= limits.max_clipped,
            "The photo is blown out or far too bright.",
        ),
        (frame.contrast >= limits.min_contrast, "The photo is blank, or far plainer than any training photo."),
        (
            limits.min_aspect <= frame.aspect <= limits.max_aspect,
            "The photo's shape is far from that of any training photo.",
        ),
        (frame.sharpness >= limits.min_sharpness, "The photo is blurred or has too few pixels."),
        (
            unfamiliarity <= limits.max_unfamiliarity,
            "The photo does not look like the product that this model was trained on.",
        ),
    )
    return next((reason for passed, reason in tests if not passed), None)
