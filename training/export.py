"""From PyTorch to ONNX, and the check that nothing changed on the way."""

import io
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from flawlens.errors import FlawlensError
from flawlens.images import Pixels
from flawlens.observation import BASELINE_OUTPUT, EXTRACTOR_OUTPUTS
from flawlens.runtime import Graph

OPSET = 17
TEACHER_PREFIX = "teacher/"
OUTPUTS = (*EXTRACTOR_OUTPUTS, BASELINE_OUTPUT)
PARITY_TOLERANCE = 5e-3


class ParityError(FlawlensError):
    pass


def to_onnx(module: nn.Module, inputs: dict[str, Tensor], outputs: Sequence[str], batched: bool = False) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        # The tracing exporter takes 0.3 s where the newer one takes 6 s, and parity is checked either way.
        torch.onnx.export(
            module.cpu().eval(),
            tuple(inputs.values()),
            buffer,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={name: {0: "parts"} for name in (*inputs, *outputs)} if batched else None,
            opset_version=OPSET,
            dynamo=False,
        )
    return buffer.getvalue()


def export_predictor(predictor: nn.Module, concepts: int) -> bytes:
    """In double precision, so that scores far from the thresholds still keep their order."""
    logits = torch.zeros(2, concepts, dtype=torch.float64)
    return to_onnx(predictor.double(), {"logits": logits}, ["label_logit"], batched=True)


def chain(first: bytes, second: bytes) -> bytes:
    """One graph, in which the outputs of `first` feed the inputs of `second` that have their names."""
    front, back = onnx.load_from_string(first), onnx.load_from_string(second)
    links = [(TEACHER_PREFIX + output.name, output.name) for output in front.graph.output]
    front = onnx.compose.add_prefix(front, TEACHER_PREFIX, rename_inputs=False)
    front.ir_version = back.ir_version
    joined: bytes = onnx.compose.merge_models(front, back, links).SerializeToString()
    return joined


def check_parity(
    modules: tuple[nn.Module, nn.Module], graphs: tuple[Graph, Graph], tiles: Iterable[tuple[Path, Pixels]]
) -> float:
    """Run the extractor and the predictor both ways. Returns the largest relative difference."""
    worst = 0.0
    for path, tile in tiles:
        with torch.no_grad():
            expected = list(modules[0](torch.tensor(tile[None])))
            expected.append(modules[1](expected[0].double()))
        exported = graphs[0].run(OUTPUTS, tile[None])
        exported += graphs[1].run(["label_logit"], exported[0].astype(np.float64))
        for name, ours, theirs in zip((*OUTPUTS, "label_logit"), expected, exported, strict=True):
            reference = ours.numpy()
            if name == "concept_maps":  # of two cells that tie, each runtime may read another
                reference, theirs = np.sort(reference, axis=None), np.sort(theirs, axis=None)
            difference = float((np.abs(reference - theirs) / (1 + np.abs(theirs))).max(initial=0))
            if not difference <= PARITY_TOLERANCE:
                raise ParityError(
                    f"The exported model differs from PyTorch on {path}: '{name}' is off by {difference:.2g}. "
                    "No bundle was written."
                )
            worst = max(worst, difference)
    return worst
