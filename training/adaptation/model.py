"""A bundle's networks, opened for more training. The teacher stays the ONNX graph that it is served as."""

from dataclasses import dataclass
from typing import Self

import onnx
import safetensors.torch
import torch
from torch import Tensor

from flawlens.bundle import EXTRACTOR, WEIGHTS, Bundle
from flawlens.errors import BundleError
from training.export import TEACHER_PREFIX, chain
from training.familiarity import Familiarity
from training.recipes.concept_networks import CellHead, Reading
from training.recipes.graphs import export_reading
from training.recipes.mixture import Mixture
from training.recipes.teacher import FEATURES, FINE_STRIDE, GraphReader
from training.recipes.visual_networks import VisualBranch

READING = "extractor.reading."


@dataclass(frozen=True)
class Model:
    teacher: bytes
    reader: GraphReader
    reading: Reading
    other_weights: dict[str, Tensor]
    grid: tuple[int, int]

    @classmethod
    def open(cls, bundle: Bundle) -> Self:
        if bundle.manifest.training.recipe != "default":
            raise BundleError(f"{bundle.folder} was made by the paper recipe, and only the default one adapts")
        weights = safetensors.torch.load(bundle.read(WEIGHTS))
        own = {name.removeprefix(READING): weights.pop(name) for name in list(weights) if name.startswith(READING)}
        width, height = bundle.manifest.input.tile
        grid = (height // FINE_STRIDE, width // FINE_STRIDE)
        teacher = _teacher(bundle.read(EXTRACTOR))
        return cls(teacher, GraphReader(teacher), _reading(_with_branches(own), grid), weights, grid)

    def graph(self) -> bytes:
        expert, (rows, columns) = self.reading.visual.experts[0], self.grid
        fine = torch.randn(1, expert.whiten_fine.in_channels, rows, columns)
        coarse = torch.randn(1, expert.whiten_coarse.in_channels, rows // 2, columns // 2)
        return chain(self.teacher, export_reading(self.reading, fine, coarse))

    def weights(self) -> bytes:
        own = {READING + name: value.contiguous() for name, value in self.reading.state_dict().items()}
        return safetensors.torch.save(self.other_weights | own)


def _teacher(extractor: bytes) -> bytes:
    model = onnx.load_from_string(extractor)
    graph = model.graph
    nodes = [node for node in graph.node if node.output[0].startswith(TEACHER_PREFIX)]
    stored = [tensor for tensor in graph.initializer if tensor.name.startswith(TEACHER_PREFIX)]
    for node in nodes:
        node.name = node.name.removeprefix(TEACHER_PREFIX)
        for names in (node.input, node.output):
            names[:] = [name.removeprefix(TEACHER_PREFIX) for name in names]
    for tensor in stored:
        tensor.name = tensor.name.removeprefix(TEACHER_PREFIX)
    outputs = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * 4) for name in FEATURES]
    front = onnx.helper.make_graph(nodes, "teacher", graph.input, outputs, stored)
    written: bytes = onnx.helper.make_model(
        front, opset_imports=model.opset_import, ir_version=model.ir_version
    ).SerializeToString()
    return written


def _with_branches(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Bundles from before there were product concepts store their one branch without a number, and no router."""
    if "visual.offset" not in weights:
        return weights
    return {name.replace("visual.", "visual.branches.0.", 1): value for name, value in weights.items()} | {
        "visual.scale": torch.tensor([0.0, 1.0]),
        "visual.router.correction": torch.zeros(1, len(weights["visual.whiten_coarse.bias"])),
        "visual.branches.0.first_centre": torch.tensor(0.0),
        "visual.branches.0.first_spread": torch.tensor(1.0),
    }


def _reading(weights: dict[str, Tensor], grid: tuple[int, int]) -> Reading:
    def expert(prefix: str) -> VisualBranch:
        fine, coarse = (len(weights[f"{prefix}whiten_{name}.bias"]) for name in FEATURES)
        branch = VisualBranch(fine, coarse, grid)
        branch.familiarity = Familiarity(weights[f"{prefix}familiarity.prototypes"])
        return branch

    def head(name: str) -> CellHead | None:
        if f"{name}.signs" not in weights:
            return None
        return CellHead(weights[f"{name}.layers.1.weight"].shape[1], weights[f"{name}.signs"].tolist())

    experts = [expert(f"visual.branches.{index}.") for index in range(len(weights["visual.router.correction"]))]
    reading = Reading(Mixture(experts), head("concepts"), head("baseline"))
    reading.load_state_dict(weights)
    return reading.to(memory_format=torch.channels_last).eval()
