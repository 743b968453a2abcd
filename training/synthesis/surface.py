"""Where the part is in a photo, so that no defect is drawn on the background."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

SIDE, BORDER = 128, 3
# In grey levels: how even a border must be to count as background, and how far a part must differ from it.
EVEN_BORDER, LEAST_CONTRAST = 6, 14
SMALLEST_PART_SHARE = 0.02


def find_part(photo: Image.Image) -> NDArray[np.bool_]:
    """(SIDE, SIDE). A photo without a plain background is all part, as with a web or a close-up."""
    pixels = np.asarray(photo.resize((SIDE, SIDE), Image.Resampling.BOX), np.float32).reshape(SIDE * SIDE, -1)
    down, across = (axis.ravel() for axis in np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j])
    slope = np.stack([np.ones_like(down), down, across], axis=1)
    border = np.maximum(np.abs(down), np.abs(across)) > 1 - 2 * BORDER / SIDE
    plain = border
    for _ in range(3):  # a part may touch the border, so the worst pixels are left out of the next fit
        distance = np.abs(pixels - slope @ np.linalg.lstsq(slope[plain], pixels[plain])[0]).max(axis=1)
        unevenness = np.quantile(distance[border], 0.7)
        plain = border & (distance <= unevenness)
    # A third of the part's own contrast leaves out its shadow.
    level = max(LEAST_CONTRAST, min(3 * LEAST_CONTRAST, np.quantile(distance, 0.97) / 3))
    differs = np.pad((distance > level).reshape(SIDE, SIDE), 4, mode="edge")
    part = ndimage.binary_opening(ndimage.binary_closing(differs, iterations=2))[4:-4, 4:-4]
    if unevenness > EVEN_BORDER or part.mean() < SMALLEST_PART_SHARE:
        return np.ones((SIDE, SIDE), np.bool_)
    return np.asarray(part)
