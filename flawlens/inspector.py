"""The public Python API."""

import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from flawlens.bundle import EXTRACTOR, Bundle
from flawlens.decision import Answers, Judge, confirmed_defects, merge_answers
from flawlens.errors import FlawlensError
from flawlens.frame_check import frame_problem, measure_frame
from flawlens.framing import Framer
from flawlens.heatmap import draw_heatmap, draw_overlay
from flawlens.images import ImageSource, decode
from flawlens.manifest import OTHER, Thresholds
from flawlens.observation import Observation, extract
from flawlens.result import Result
from flawlens.runtime import CPU_PROVIDER, Graph, available_cpus

# The networks are small, so more threads than this only add waiting.
MAX_USEFUL_THREADS = 4


@dataclass(frozen=True)
class Inspection:
    """One part: what the model saw, and the answers given so far."""

    id: str
    observation: Observation = field(repr=False)
    judge: Judge = field(repr=False)
    thresholds: Thresholds
    answers: Answers = field(default_factory=dict)

    @cached_property
    def result(self) -> Result:
        return self.judge.judge(self.id, self.observation, self.answers, self.thresholds)

    @property
    def why_it_cannot_pass(self) -> str | None:
        if reason := self.observation.reason:
            return f"{reason} No answer can pass it: photograph the part again."
        if defects := confirmed_defects(self.judge.concepts, self.answers):
            return f"A part with a confirmed defect ({', '.join(defects)}) cannot pass."
        return None

    def intervene(self, concepts: Mapping[str, bool | None]) -> Self:
        """A copy with these answers added; None takes one back. Only the label predictor runs again."""
        return replace(self, answers=merge_answers(self.judge.concepts, self.answers, concepts))

    def heatmap(self, concept: str | None = None) -> Image.Image:
        """A transparent layer of the photo's size: the anomaly map, or where one concept's evidence lies."""
        heat = self.judge.heat(self.observation, concept or OTHER)
        return draw_heatmap(heat, self.judge.manifest.input, self.observation.size)

    def overlay(self, photo: ImageSource) -> Image.Image:
        return draw_overlay(decode(photo), self.heatmap(), self.result.regions)


class Inspector:
    """A loaded bundle. Several threads may call it at once."""

    def __init__(
        self,
        bundle: str | os.PathLike[str] | Bundle,
        *,
        name: str | None = None,
        threads: int | None = None,
        provider: str = CPU_PROVIDER,
    ) -> None:
        self.bundle = bundle if isinstance(bundle, Bundle) else Bundle.open(Path(bundle))
        self.manifest = self.bundle.manifest
        self.judge = Judge(self.bundle, name or self.bundle.folder.resolve().name)
        self.normal = [concept.kind == "normal" for concept in self.manifest.concepts]
        mask = self.manifest.input.ignore
        self.framer = Framer(self.manifest.input, self.bundle.read(mask) if mask else None)
        threads = threads or min(available_cpus(), MAX_USEFUL_THREADS)
        self.extractor = Graph(self.bundle.read(EXTRACTOR), threads, provider)

    def inspect(self, image: ImageSource, thresholds: Thresholds | None = None) -> Inspection:
        """`image` is a path, a file's bytes, a Pillow image, or a grey or RGB array."""
        return self.inspect_photo(decode(image), thresholds)

    def inspect_photo(self, photo: Image.Image, thresholds: Thresholds | None = None) -> Inspection:
        """For a photo that `decode` has already read."""
        frame = self.framer.frame(photo)
        seen = extract(self.extractor, self.manifest.input, self.normal, frame, photo.size)
        if not (np.isfinite(seen.logits).all() and np.isfinite(seen.anomaly_map).all()):
            raise FlawlensError(f"The model in {self.bundle.folder} gave values that are not numbers")
        reason = frame_problem(measure_frame(frame, photo), seen.unfamiliarity, self.manifest.frame)
        return Inspection(
            uuid.uuid4().hex, replace(seen, reason=reason), self.judge, thresholds or self.manifest.thresholds
        )
