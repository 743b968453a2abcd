"""What the networks saw in one photo. Everything after this point is cheap to redo."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from flawlens.framing import cut_tiles, stitch
from flawlens.images import Pixels
from flawlens.manifest import Geometry, Size
from flawlens.runtime import Graph

EXTRACTOR_OUTPUTS = ("logits", "anomaly_map", "concept_maps", "unfamiliarity")
# A label logit that bypasses the concepts. Only evaluation reads it, to show what the bottleneck costs.
BASELINE_OUTPUT = "baseline_logit"
PRODUCTS_OUTPUT = "products"  # only in a model of several


@dataclass(frozen=True)
class Observation:
    logits: NDArray[np.float64]  # (concepts,), uncalibrated, with `other` last
    anomaly_map: NDArray[np.float32]  # (h, w), in the units of the logit of `other`
    concept_maps: NDArray[np.float32]  # (concepts - 1, h', w'), in the units of each logit
    unfamiliarity: float
    size: Size  # of the source image
    reason: str | None = None  # why the frame check holds this photo
    products: tuple[float, ...] = ()  # the probability of each product concept

    @property
    def product(self) -> int:
        return int(np.argmax(self.products)) if self.products else 0


def extract(
    extractor: Graph, geometry: Geometry, normal: Sequence[bool], frame: Pixels, source_size: Size
) -> Observation:
    """A defect counts if any tile shows it, and a `normal` concept only if every tile does."""
    wanted = [*EXTRACTOR_OUTPUTS, *{PRODUCTS_OUTPUT}.intersection(extractor.outputs)]
    results = [extractor.run(wanted, tile[None]) for tile in cut_tiles(geometry, frame)]
    logits, anomaly_maps, concept_maps, unfamiliarity, *products = (
        np.concatenate(output) for output in zip(*results, strict=True)
    )
    strongest = logits.max(axis=0).astype(np.float64)
    strongest[list(normal)] = logits.min(axis=0)[list(normal)]
    return Observation(
        strongest,
        stitch(geometry, anomaly_maps),
        stitch(geometry, concept_maps),
        float(unfamiliarity.mean()),
        source_size,
        products=tuple(products[0].mean(axis=0).tolist()) if products else (),
    )
