"""A rendered product line for the demo and the tests: a machined flange with four kinds of defect."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import gaussian_filter

from flawlens.parallel import parallel_map
from training.brushes import Field, noise, soft_step, stroke, walk
from training.data.labels import VOCABULARY_FILE, write_vocabulary
from training.data.samples import ConceptSpec

SIDE = 384
OUTER_RADIUS, BORE_RADIUS, BOLT_CIRCLE, BOLT_RADIUS, BOLTS = 160, 52, 112, 13, 6

_Y, _X = np.mgrid[:SIDE, :SIDE].astype(np.float32)


@dataclass
class Scene:
    random: np.random.Generator
    pixels: Field  # (SIDE, SIDE, 3)
    metal: Field  # 1 on the part
    centre: NDArray[np.float64]
    first_bolt: float

    def point(self, radius: float, angle: float) -> NDArray[np.float64]:
        return np.asarray(self.centre + radius * np.array([np.cos(angle), np.sin(angle)]))

    def between_bolts(self) -> float:
        return float(
            self.first_bolt + (self.random.integers(BOLTS) + self.random.uniform(0.35, 0.65)) * 2 * np.pi / BOLTS
        )

    def noise(self, sigma: float) -> Field:
        return noise(SIDE, sigma, self.random)

    def paint(self, opacity: Field, colour: Field | tuple[int, int, int]) -> None:
        self.pixels += (opacity * self.metal)[..., None] * (np.asarray(colour, np.float32) - self.pixels)


def _distance(point: NDArray[np.float64]) -> Field:
    return np.asarray(np.hypot(_X - point[0], _Y - point[1]), np.float32)


def _good_part(random: np.random.Generator) -> Scene:
    centre = SIDE / 2 + random.uniform(-7, 7, 2)
    scene = Scene(random, np.zeros((SIDE, SIDE, 3), np.float32), _X, centre, random.uniform(-0.15, 0.15))
    radius, angle = _distance(centre), np.arctan2(_Y - centre[1], _X - centre[0])
    holes = [_distance(scene.point(BOLT_CIRCLE, scene.first_bolt + n * 2 * np.pi / BOLTS)) for n in range(BOLTS)]
    inside = np.minimum.reduce([OUTER_RADIUS - radius, radius - BORE_RADIUS, *(h - BOLT_RADIUS for h in holes)])
    scene.metal = soft_step(inside)
    shadow = gaussian_filter(np.roll(scene.metal, (6, 4), (0, 1)), 4)
    scene.pixels += (np.array([38, 52, 58]) + 2 * scene.noise(0.8)[..., None]) * (1 - 0.5 * shadow[..., None])

    turning_marks = np.interp(radius, np.arange(0, SIDE, 1.5), random.normal(0, 3.5, 256))
    sheen = 24 * np.cos(2 * (angle - random.normal(0.8, 0.1)))
    chamfer = (1 - soft_step(inside - 4, 2)) * 5 * np.gradient(gaussian_filter(inside, 1), axis=0) * 9
    groove = -38 * np.exp(-(((radius - 76) / 1.6) ** 2))
    grey = 158 + turning_marks + sheen + chamfer + groove + 1.5 * scene.noise(9)
    scene.paint(np.ones_like(scene.metal), (grey[..., None] * np.array([1.0, 1.02, 1.06])).astype(np.float32))
    return scene


def _scratch(scene: Scene, strength: float) -> Field:
    random = scene.random
    headings = random.uniform(0, 2 * np.pi) + np.linspace(0, random.normal(0, 0.4), 10)
    path = walk(np.zeros(2), headings, random.uniform(40, 80))
    mark = stroke(SIDE, path - path[5] + scene.point(random.uniform(90, 130), scene.between_bolts()), 3)
    scene.paint(0.5 * strength * np.roll(mark, (1, 1), (0, 1)), (80, 80, 85))
    scene.paint(strength * mark, (250, 250, 255))
    return mark


def _crack(scene: Scene, strength: float) -> Field:
    angle = scene.between_bolts()
    headings = angle + np.pi + scene.random.normal(0, 0.6, 14)
    path = walk(scene.point(OUTER_RADIUS, angle), headings, scene.random.uniform(45, 85))
    mark = np.maximum(stroke(SIDE, path, 2), stroke(SIDE, path[:8], 4))
    scene.paint(strength * mark, (25, 25, 28))
    return mark


def _rust(scene: Scene, strength: float) -> Field:
    spot = _distance(scene.point(scene.random.uniform(88, 135), scene.between_bolts()))
    mark = soft_step(scene.random.uniform(10, 20) + 3.5 * scene.noise(4) - spot, 7)
    scene.paint(strength * mark * np.clip(0.75 + 0.2 * scene.noise(1), 0, 1), (142, 78, 34))
    return mark


def _chip(scene: Scene, strength: float) -> Field:
    bite = _distance(scene.point(OUTER_RADIUS + 2, scene.random.uniform(0, 2 * np.pi))) + 2 * scene.noise(2.5)
    depth = 5 + strength * scene.random.uniform(9, 15)
    mark = soft_step(depth - bite)
    scene.paint(mark, (105 + 22 * scene.noise(0.9))[..., None])
    scene.paint(soft_step(depth - 5 - bite), (30, 41, 46))
    return mark


DEFECTS: dict[str, tuple[Callable[[Scene, float], Field], str]] = {
    "scratch": (_scratch, "A thin bright line across the turning marks"),
    "crack": (_crack, "A dark jagged line that starts at the rim"),
    "rust": (_rust, "An orange-brown patch on the face"),
    "chip": (_chip, "Metal broken away from the rim"),
}


def render_part(seed: int, defect: str | None = None, strength: float = 1.0) -> tuple[Image.Image, Image.Image]:
    """A photo, and the mask of its defect."""
    scene = _good_part(np.random.default_rng(seed))
    mark = DEFECTS[defect][0](scene, strength) * scene.metal if defect else np.zeros_like(scene.metal)
    exposed = scene.pixels * scene.random.uniform(0.92, 1.08) + 1.5 * scene.noise(0)[..., None]
    return Image.fromarray(exposed.clip(0, 255).astype(np.uint8)), Image.fromarray(mark > 0.2)


def render_dataset(folder: Path, good: int, per_defect: int, first_seed: int = 0) -> None:
    """A plain training folder, with masks and concept descriptions."""
    kinds = [None] * good + [name for name in DEFECTS for _ in range(per_defect)]

    def render(seed: int) -> None:
        kind = kinds[seed - first_seed]
        photo, mask = render_part(seed, kind, strength=(1.0, 0.8, 0.55)[seed % 3])
        _save(photo, folder / (kind or "good") / f"{seed:05}.jpg")
        if kind:
            _save(mask, folder / "ground_truth" / kind / f"{seed:05}_mask.png")

    list(parallel_map(render, range(first_seed, first_seed + len(kinds))))
    if per_defect:
        write_vocabulary(
            folder / VOCABULARY_FILE, [ConceptSpec(name, text, "defect") for name, (_, text) in DEFECTS.items()]
        )


def render_line(folder: Path, parts: int, first_seed: int) -> None:
    """Unlabelled photos as a line would post them. A third have a defect, and some of those are faint."""

    def render(seed: int) -> None:
        defect = list(DEFECTS)[seed // 3 % len(DEFECTS)] if seed % 3 == 0 else None
        _save(
            render_part(seed, defect, strength=(0.9, 0.12, 0.5, 0.2, 0.3)[seed % 5])[0],
            folder / f"{seed}.jpg",
        )

    list(parallel_map(render, range(first_seed, first_seed + parts)))


def _save(picture: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, quality=92)
