"""Shapes and noise, which the demo's renderer and the synthetic defects share."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

Field = NDArray[np.floating]
Points = NDArray[np.float64]


def noise(side: int, sigma: float, random: np.random.Generator) -> Field:
    field: Field = gaussian_filter(random.standard_normal((side, side), np.float32), sigma)
    return field / float(field.std())


def soft_step(distance: Field, softness: float = 1.2) -> Field:
    return np.clip(distance / softness + 0.5, 0, 1).astype(np.float32)


def stroke(side: int, points: Points, half_pixels: int) -> Field:
    canvas = Image.new("L", (2 * side, 2 * side))
    ImageDraw.Draw(canvas).line((2 * points).ravel().tolist(), 255, half_pixels)
    return np.asarray(canvas.reduce(2), np.float32) / 255


def walk(start: Points, headings: Points, length: float) -> Points:
    steps = np.stack([np.cos(headings), np.sin(headings)], axis=1) * length / len(headings)
    return np.vstack([start, start + steps.cumsum(axis=0)])
