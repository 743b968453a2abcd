"""More views of a product that has only a few photos."""

from collections.abc import Sequence
from itertools import islice, permutations

import numpy as np
from PIL import Image, ImageFilter

from flawlens.images import Pixels

SIDE, ANGLES, PAIRS = 48, 36, 12
# Neither nearly straight nor nearly upside down, which many parts in a fixture also resemble.
TURNED = [n for n in range(ANGLES) if 30 <= 360 * n / ANGLES % 180 <= 150]
ALIKE, AS_GOOD = 0.6, 1.1


def lies_at_any_angle(frames: Sequence[Pixels]) -> bool:
    """Whether one photo, turned well round, is as close to another as it is unturned."""
    if frames[0].shape[0] != frames[0].shape[1]:
        return False
    small = [Image.fromarray(f).convert("L").resize((SIDE, SIDE)).filter(ImageFilter.GaussianBlur(1)) for f in frames]
    inside = np.hypot(*np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]) < 0.95

    def shape(picture: Image.Image, angle: float = 0) -> np.ndarray:
        values = np.asarray(picture.rotate(angle, Image.Resampling.BILINEAR), np.float32)[inside]
        return np.asarray((values - values.mean()) / (values.std() + 1e-3))

    votes = []
    for first, second in islice(permutations(small, 2), PAIRS):
        errors = np.array([np.abs(shape(first, 360 * n / ANGLES) - shape(second)).mean() for n in range(ANGLES)])
        votes.append(errors[TURNED].min() < min(ALIKE, AS_GOOD * errors[[-1, 0, 1]].min()))
    return bool(votes) and 3 * sum(votes) >= len(votes)


def varied(tile: Pixels, any_angle: bool, random: np.random.Generator) -> Pixels:
    """As another photo of such a part might be: turned, nearer or further, lit otherwise, and with its own grain."""
    margin = min(tile.shape[:2]) // 4
    padded = Image.fromarray(np.pad(tile, ((margin, margin), (margin, margin), (0, 0)), mode="edge"))
    turned = padded.rotate(random.uniform(0, 360) if any_angle else random.normal(0, 3), Image.Resampling.BICUBIC)
    reach = np.array(tile.shape[1::-1]) / 2 * random.uniform(0.95, 1.05, 2)
    box = (*(np.array(turned.size) / 2 - reach), *(np.array(turned.size) / 2 + reach))
    pixels = np.asarray(turned.resize(tile.shape[1::-1], Image.Resampling.BICUBIC, box), np.float32) / 255
    light = Image.fromarray(random.normal(1, 0.08, (4, 4)).astype(np.float32)).resize(tile.shape[1::-1])
    lit = pixels ** random.uniform(0.8, 1.25) * np.asarray(light)[..., None] * 255
    grain = random.standard_normal((*tile.shape[:2], 1), np.float32) * random.uniform(0, 2.5)
    return np.asarray((lit + grain).clip(0, 255), np.uint8)
