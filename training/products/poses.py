"""More views of a product that has only a few photos."""

from collections.abc import Sequence
from itertools import islice, permutations

import numpy as np
from PIL import Image, ImageFilter

from flawlens.images import Pixels

SIDE, ANGLES, PAIRS = 48, 36, 12
CLEARLY_BETTER, AS_GOOD = 0.7, 1.25


def lies_at_any_angle(frames: Sequence[Pixels]) -> bool:
    """Whether turning one photo brings it clearly closer to another, or makes no difference, as with a disc."""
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
        nearly_straight = errors[[-1, 0, 1]].min()
        alike_when_turned = errors[2:-1].min() < min(0.6, CLEARLY_BETTER * nearly_straight)
        votes.append(alike_when_turned or errors.mean() < min(0.4, AS_GOOD * nearly_straight))
    return bool(votes) and 3 * sum(votes) >= len(votes)


def turned(tile: Pixels, random: np.random.Generator) -> Pixels:
    margin = tile.shape[0] // 4
    padded = Image.fromarray(np.pad(tile, ((margin, margin), (margin, margin), (0, 0)), mode="edge"))
    return np.asarray(padded.rotate(random.uniform(0, 360), Image.Resampling.BICUBIC))[margin:-margin, margin:-margin]
