"""What the generators share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from PIL import Image

from training.data.samples import Sample


@dataclass(frozen=True)
class Made:
    picture: Image.Image
    mask: Image.Image
    concepts: Mapping[str, bool]  # only those that the generator can vouch for
    donor: Sample | None = None  # the real photo whose defect this shows


class Discarded(Exception):  # noqa: N818
    """This attempt gave no usable picture. The message says why, in words that can be counted."""


class Generator(Protocol):
    name: str

    @property
    def kinds(self) -> Sequence[str]:
        """The defect types that it can make."""

    def make(self, photo: Image.Image, kind: str, random: np.random.Generator) -> Made:
        """A defective copy of a good photo, of the same size and mode. Several threads may call it at once."""
