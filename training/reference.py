"""The known parts that a bundle carries for adaptation: frames to rehearse on, and frames to be checked on."""

import io
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import TypeVar

import numpy as np
from PIL import Image
from pydantic import BaseModel, TypeAdapter

from flawlens.bundle import REFERENCE, Bundle
from flawlens.images import Pixels, decode
from flawlens.manifest import Geometry
from flawlens.parallel import parallel_map
from training.data.samples import GOOD
from training.geometry import budget_share

Item = TypeVar("Item")

INDEX = "index.json"
# In frames of 384x384. Larger frames are fewer, so that the bundle stays small.
CHECK_GOOD, CHECK_GOOD_EACH, REHEARSED_EACH, DEFECTS = 100, 24, 16, 40
FEWEST_CHECK_GOOD, FEWEST = 20, 4


class About(BaseModel):
    digest: str
    kind: str | None  # GOOD, a defect type, or None while nobody has said
    group: str
    concepts: dict[str, bool] = {}
    rehearsed: bool = False  # the model has learned from it, so nothing is checked on it
    original: bool = False  # from the first training, as against a later step
    product: int = 0
    passes: int = 0  # a held part that turned out good came with this many that passed unseen


@dataclass(frozen=True)
class Part:
    about: About
    frame: Callable[[], Pixels] = field(repr=False)

    @property
    def is_good(self) -> bool:
        return self.about.kind == GOOD

    @property
    def is_defective(self) -> bool:
        return self.about.kind not in (GOOD, None)

    def changed(self, **changes: object) -> "Part":
        return Part(self.about.model_copy(update=changes), self.frame)


def in_turns(groups: Iterable[Sequence[Item]]) -> list[Item]:
    """The first of each group, then the second of each: any leading share then covers the small groups too."""
    return [item for turn in zip_longest(*groups) for item in turn if item is not None]


def _spread(parts: Iterable[Part], most: float, fewest: int) -> list[Part]:
    groups: dict[tuple[int, str | None], list[Part]] = {}
    for part in parts:
        groups.setdefault((part.about.product, part.about.kind), []).append(part)
    return in_turns(groups.values())[: max(round(most), fewest * len({product for product, _ in groups}))]


def choose(parts: Sequence[Part], geometry: Geometry, products: int) -> list[Part]:
    """Earlier ones are preferred."""
    budget = budget_share(geometry.frame)
    limits: Mapping[tuple[bool, bool], float] = {
        (True, False): max(CHECK_GOOD, CHECK_GOOD_EACH * products),
        (True, True): REHEARSED_EACH * products,
        (False, False): DEFECTS,
        (False, True): DEFECTS / 2,
    }
    return [
        part
        for role, most in limits.items()
        for part in _spread(
            (p for p in parts if p.about.kind and (p.is_good, p.about.rehearsed) == role),
            most * budget,
            FEWEST_CHECK_GOOD if role == (True, False) else FEWEST,
        )
    ]


def pack(parts: Sequence[Part]) -> bytes:
    """Without loss, so that a frame scores exactly as its photo did."""

    def encode(part: Part) -> bytes:
        frame, buffer = part.frame(), io.BytesIO()
        is_grey = (frame == frame[..., :1]).all()
        Image.fromarray(frame[..., 0] if is_grey else frame).save(buffer, "PNG", compress_level=2)
        return buffer.getvalue()

    numbers: dict[str, int] = {}  # a group may be named by a path or a serial number, and bundles are shared
    index = [p.changed(group=str(numbers.setdefault(p.about.group, len(numbers)))).about for p in parts]
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr(zipfile.ZipInfo(INDEX), TypeAdapter(list[About]).dump_json(index))
        for number, content in enumerate(parallel_map(encode, parts)):
            files.writestr(zipfile.ZipInfo(f"{number}.png"), content)
    return archive.getvalue()


def unpack(bundle: Bundle) -> list[Part]:
    if REFERENCE not in bundle.manifest.checksums:
        return []

    def frame(content: bytes) -> Pixels:
        return np.asarray(decode(content).convert("RGB"))

    with zipfile.ZipFile(io.BytesIO(bundle.read(REFERENCE))) as files:
        index = TypeAdapter(list[About]).validate_json(files.read(INDEX))
        return [Part(about, partial(frame, files.read(f"{number}.png"))) for number, about in enumerate(index)]
