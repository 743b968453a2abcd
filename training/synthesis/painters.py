"""Six kinds of defect, painted on the part. Lengths are in the pixels of the frame that the networks see."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageColor
from scipy import ndimage

from flawlens.spreadsheet import fold
from training.brushes import Field, Points, noise, soft_step, stroke, walk
from training.data.samples import ConceptSpec
from training.geometry import DEFAULT_SIDE
from training.synthesis.generator import Discarded, Made
from training.synthesis.surface import SIDE, find_part

CANVAS = 160
CENTRE = np.full(2, CANVAS / 2)
MOST_SHRINK = 10 / 3  # as with the default smallest defect
NEGATIONS = {"no", "not", "missing", "absent", "without"}
SIZES = {"small": (0, 0.6), "large": (0.8, 1.2)}
VISIBLE_CHANGE, FEWEST_CHANGED = 8, 12


@dataclass
class Canvas:
    """The area around one defect. The result is photo * gain + added, so the photo's own grain survives."""

    random: np.random.Generator
    part: Field
    surface: Field  # the part's colour here
    outside: Field  # what shows where material is missing
    tint: Field | None
    sizes: tuple[float, float]  # which part of each range to draw from
    gain: Field = field(default_factory=lambda: np.ones((CANVAS, CANVAS, 3), np.float32))
    added: Field = field(default_factory=lambda: np.zeros((CANVAS, CANVAS, 3), np.float32))

    def paint(self, opacity: Field, colour: ArrayLike) -> None:
        cover = (opacity.clip(0, 1) * self.part)[..., None]
        self.gain, self.added = self.gain * (1 - cover), self.added * (1 - cover) + cover * np.asarray(colour)

    def shade(self, opacity: Field, factor: ArrayLike) -> None:
        change = 1 + (opacity.clip(0, 1) * self.part)[..., None] * (np.asarray(factor) - 1)
        self.gain, self.added = self.gain * change, self.added * change

    def noise(self, sigma: float) -> Field:
        return noise(CANVAS, sigma, self.random)

    def between(self, low: float, high: float) -> float:
        """As likely to be small as large."""
        return math.exp(self.random.uniform(math.log(low), math.log(high)))

    def size(self, low: float, high: float) -> float:
        return float(low * (high / low) ** self.random.uniform(*self.sizes))

    def blob(self, radius: float, roughness: float) -> Field:
        """The distance inside an uneven, stretched outline."""
        down, across = np.mgrid[:CANVAS, :CANVAS] - CANVAS / 2
        turned = (across + 1j * down) * np.exp(1j * self.random.uniform(0, np.pi))
        distance = np.hypot(turned.real, turned.imag * self.between(1, 2))
        return np.asarray(radius * (1 + roughness * self.noise(max(1, radius / 3))) - distance)

    def line(self, length: float, bend: float, jitter: float) -> Points:
        headings = self.random.uniform(0, 2 * np.pi) + np.linspace(0, self.random.normal(0, bend), 16)
        path = walk(CENTRE, headings + self.random.normal(0, jitter, 16), length)
        return np.asarray(path - path[8] + CENTRE)


def _scuff(canvas: Canvas) -> None:
    """Many fine grooves side by side, which catch the light or lie in shadow."""
    random = canvas.random
    streaks = ndimage.gaussian_filter(canvas.noise(0), (random.uniform(0.4, 1.2), random.uniform(2, 10)))
    down, across = np.mgrid[:CANVAS, :CANVAS] - CANVAS / 2
    length, width = canvas.size(16, 60), canvas.size(6, 22)
    inside = 1 + 0.2 * canvas.noise(3) - np.hypot(across / length, down / width)
    angle = random.uniform(0, 180)
    streaks, mark = (ndimage.rotate(f, angle, reshape=False, order=1) for f in (streaks, soft_step(inside, 0.2)))
    bare = (0.5 * canvas.surface + 0.5 * canvas.surface.mean() + 15) * canvas.between(0.8, 1.8)
    grooves = 1 + random.uniform(0.12, 0.4) * streaks / streaks.std()
    canvas.paint(mark * random.uniform(0.7, 1), bare * grooves[..., None])


def _scratch(canvas: Canvas) -> None:
    random = canvas.random
    if random.random() < 0.6:
        _scuff(canvas)
        return
    path = canvas.line(canvas.size(18, 110), bend=0.3, jitter=0.04)
    bright = np.minimum(canvas.surface * random.uniform(1.3, 2) + random.uniform(30, 90), 255)
    for number in range(random.choice([1, 1, 2, 3, 5])):
        mark = stroke(CANVAS, path + number * random.normal(0, 2.5, 2), int(random.integers(2, 8)))
        mark = mark * (0.8 + 0.25 * canvas.noise(1.5))
        canvas.shade(np.roll(mark, random.integers(-2, 3, 2), (0, 1)), random.uniform(0.4, 0.9))
        canvas.paint(mark * random.uniform(0.45, 1), bright)


def _crack(canvas: Canvas) -> None:
    random = canvas.random
    path = canvas.line(canvas.size(35, 150), bend=0.3, jitter=canvas.between(0.04, 0.55))
    mark = stroke(CANVAS, path, int(random.integers(2, 7)))
    if random.random() < 0.3:
        branch = walk(path[random.integers(4, 12)], random.uniform(0, 2 * np.pi) + random.normal(0, 0.5, 6), 25)
        mark = np.maximum(mark, stroke(CANVAS, branch, 2))
    mark = ndimage.gaussian_filter(mark, random.uniform(0.3, 1)) * (1.1 + 0.2 * canvas.noise(5))
    canvas.shade(mark, random.uniform(0.1, 0.6))


def _stain(canvas: Canvas) -> None:
    random, radius = canvas.random, canvas.size(7, 40)
    mark = soft_step(canvas.blob(radius, 0.2), radius * random.uniform(0.1, 0.8)) * (0.9 + 0.12 * canvas.noise(2))
    tint = random.uniform(0.3, 1, 3) * random.uniform(0.5, 0.9) if canvas.tint is None else 0.2 + 0.7 * canvas.tint
    canvas.shade(mark * random.uniform(0.6, 1), tint)


def _hole(canvas: Canvas) -> None:
    random, radius = canvas.random, canvas.size(3, 14)
    inside = canvas.blob(radius, random.uniform(0.05, 0.3))
    canvas.shade(np.roll(soft_step(inside + 1), random.integers(-2, 3, 2), (0, 1)), random.uniform(1, 1.4))
    depth = soft_step(inside, random.uniform(1, 1 + radius / 2)) * (0.95 + 0.12 * canvas.noise(1))
    canvas.shade(depth, random.uniform(0.1, 0.55))


def _chip(canvas: Canvas) -> None:
    random, radius = canvas.random, canvas.size(8, 42)
    inside = canvas.blob(radius, 0.22)
    facets = 1 + 0.25 * canvas.noise(random.uniform(0.7, 3)) + 0.15 * np.sign(canvas.noise(5))
    canvas.paint(soft_step(inside), (canvas.surface + 25) * canvas.between(0.3, 1.7) * facets[..., None])
    if random.random() < 0.5:
        canvas.paint(soft_step(inside - radius * random.uniform(0.1, 0.5)), canvas.outside)


def _foreign_matter(canvas: Canvas) -> None:
    random = canvas.random
    if random.random() < 0.35:  # a fibre
        mark = stroke(CANVAS, canvas.line(canvas.size(40, 130), bend=3, jitter=0.1), int(random.integers(3, 10)))
    else:
        mark = soft_step(canvas.blob(canvas.size(6, 40), 0.3))
    colour = random.uniform(30, 220) * random.uniform(0.7, 1.15, 3) if canvas.tint is None else 220 * canvas.tint
    canvas.shade(ndimage.gaussian_filter(np.roll(mark, (2, 2), (0, 1)), 1.5), 0.6)
    canvas.paint(mark * random.uniform(0.6, 1), colour * (1 + 0.15 * canvas.noise(random.uniform(1, 5)))[..., None])


@dataclass(frozen=True)
class Painter:
    paint: Callable[[Canvas], None]
    description: str
    words: str  # a user's concept with one of these in its name is painted this way
    on_edge: float = 0  # the share that lie on the part's outline


PAINTERS = {
    "scratch": Painter(_scratch, "A thin bright line, or a scuffed patch", "scratch|scuff|scrape|abrasion"),
    "crack": Painter(_crack, "A thin dark line, often jagged", "crack|fissure|fracture", on_edge=0.4),
    "stain": Painter(_stain, "A patch of another colour", "stain|spot|rust|colou?r|discolou?r|oil|ink|smudge"),
    "hole": Painter(_hole, "A small dark pit or hole", "(blow|pin)?hole|pit(s|ted|ting)?$|pore|porosity|void"),
    "chip": Painter(_chip, "Material broken away from an edge", "chip|break|broken|nick(s|ed)?$", on_edge=1),
    "foreign_matter": Painter(
        _foreign_matter, "Something that lies on the part", "foreign|contamin|dirt|debris|hairs?$"
    ),
}


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", name.casefold())


def painter_for(concept: str) -> str | None:
    if NEGATIONS.intersection(_words(concept)):
        return None
    matches = (name for word in _words(concept) for name, painter in PAINTERS.items() if re.match(painter.words, word))
    return next(matches, None)


def with_standard_defects(concepts: Sequence[ConceptSpec]) -> list[ConceptSpec]:
    """The user's defect concepts, and each of the six kinds that none of them stands for."""
    own = [concept for concept in concepts if concept.kind == "defect"]
    taken = {painter_for(concept.name) for concept in own} | {fold(concept.name) for concept in concepts}
    return own + [ConceptSpec(name, p.description, "defect") for name, p in PAINTERS.items() if name not in taken]


def labels_of(kind: str, concepts: Iterable[str]) -> dict[str, bool]:
    """Only a plainly different kind is absent. A large chip says nothing of a small one, or of a rough edge."""
    own = painter_for(kind)
    return {name: False for name in concepts if own and painter_for(name) not in (own, None)} | {kind: True}


def frame_pixel(photo: Image.Image) -> float:
    """How many of the photo's pixels make one of the frame's."""
    return min(math.sqrt(photo.width * photo.height) / DEFAULT_SIDE, MOST_SHRINK)


class Painted:
    name = "painted"

    def __init__(self, concepts: Sequence[ConceptSpec]) -> None:
        self._painters = {c.name: painter for c in concepts if (painter := painter_for(c.name))}

    @property
    def kinds(self) -> list[str]:
        return list(self._painters)

    def make(self, photo: Image.Image, kind: str, random: np.random.Generator) -> Made:
        painter, part, unit = PAINTERS[self._painters[kind]], find_part(photo), frame_pixel(photo)
        inner = ndimage.binary_erosion(part, iterations=2)
        places = np.argwhere(part & ~inner if random.random() < painter.on_edge or not inner.any() else inner)
        centre = (places[random.integers(len(places))][::-1] + random.random(2)) / SIDE * photo.size
        side = max(1, round(CANVAS * unit))
        left, top = (round(value - side / 2) for value in centre)
        box = (left, top, left + side, top + side)
        before = np.asarray(photo.crop(box).convert("RGB"), np.float32)
        on_part = Image.fromarray(part).convert("L").resize(photo.size, Image.Resampling.BILINEAR).crop(box)
        small = np.asarray(photo.resize((SIDE, SIDE), Image.Resampling.BOX).convert("RGB"), np.float32)
        near = np.s_[side // 2 - side // 16 : side // 2 + side // 16 + 1]
        seen = before[near, near][np.asarray(on_part)[near, near] > 127]
        colours = [ImageColor.getrgb(word) for word in _words(kind) if word in ImageColor.colormap]
        canvas = Canvas(
            random,
            np.asarray(on_part.resize((CANVAS, CANVAS)), np.float32) / 255,
            surface=np.median(seen if len(seen) else small[part], axis=0),
            outside=np.median(small[~part], axis=0) if not part.all() else 0.2 * np.median(small, axis=(0, 1)),
            sizes=next((SIZES[word] for word in _words(kind) if word in SIZES), (0, 1)),
            tint=np.array(colours[0]) / 255 if colours else None,
        )
        painter.paint(canvas)
        after = (before * _resized(canvas.gain, side) + _resized(canvas.added, side)).clip(0, 255).round()
        patch = Image.fromarray(after.astype(np.uint8)).convert(photo.mode)
        changed = np.abs(np.asarray(patch.convert("RGB")) - before).max(axis=2) > VISIBLE_CHANGE
        picture, mask = photo.copy(), Image.new("1", photo.size)
        picture.paste(patch, box)
        mask.paste(Image.fromarray(changed), box)
        if np.count_nonzero(np.asarray(mask)) < FEWEST_CHANGED * unit**2:
            raise Discarded("the defect could not be seen")
        return Made(picture, mask, labels_of(kind, self._painters))


def _resized(values: Field, side: int) -> Field:
    channels = (Image.fromarray(channel.astype(np.float32)) for channel in values.transpose(2, 0, 1))
    return np.stack(
        [np.asarray(channel.resize((side, side), Image.Resampling.BILINEAR)) for channel in channels], axis=2
    )
