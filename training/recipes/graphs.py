"""The default recipe's ONNX graph after the teacher. A product's branch runs only if the router gives it weight."""

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from flawlens.observation import PRODUCTS_OUTPUT
from training.export import OUTPUTS, to_onnx
from training.recipes.concept_networks import Reading
from training.recipes.teacher import FEATURES
from training.recipes.visual_networks import Seen

SEEN = tuple(f"seen_{name}" for name in Seen._fields)


class _Routing(nn.Module):
    def __init__(self, reading: Reading) -> None:
        super().__init__()
        self.visual = reading.visual

    def forward(self, coarse: Tensor) -> tuple[Tensor, ...]:
        shares, weights, unfamiliarity = self.visual.route(coarse)
        return shares, unfamiliarity, *weights[0].split(1)


class _Heads(nn.Module):
    def __init__(self, reading: Reading) -> None:
        super().__init__()
        self.reading = reading

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.reading.read(Seen(*inputs[:-1]), inputs[-1] + 0)


def export_reading(reading: Reading, fine: Tensor, coarse: Tensor) -> bytes:
    """From one tile's features, named as in FEATURES, to the bundle's outputs."""
    features = dict(zip(FEATURES, (part[:1].float().contiguous() for part in (fine, coarse)), strict=True))
    experts = reading.cpu().visual.experts
    if len(experts) == 1:
        return to_onnx(reading, features, OUTPUTS)
    weights = [f"weight_{index}" for index in range(len(experts))]
    routing = _load(to_onnx(_Routing(reading), {"coarse": features["coarse"]}, [PRODUCTS_OUTPUT, "distance", *weights]))
    with torch.no_grad():
        seen = dict(zip(SEEN, experts[0](*features.values()), strict=True))
    heads = _load(to_onnx(_Heads(reading), {**seen, "distance": torch.zeros(1)}, OUTPUTS), "heads/")
    branches = [
        node
        for index, expert in enumerate(experts)
        for node in _if_weighted(to_onnx(expert, features, SEEN), weights[index], f"product_{index}/")
    ]
    sums = [helper.make_node("Sum", [f"product_{k}/{name}" for k in range(len(experts))], [name]) for name in SEEN]
    graph = helper.make_graph(
        [*routing.graph.node, *branches, *sums, *heads.graph.node],
        "reading",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, value.shape) for name, value in features.items()],
        [*heads.graph.output, routing.graph.output[0]],
        [
            *routing.graph.initializer,
            *heads.graph.initializer,
            numpy_helper.from_array(np.zeros(1, np.float32), "zero"),
        ],
    )
    model = helper.make_model(graph, opset_imports=heads.opset_import, ir_version=heads.ir_version)
    written: bytes = model.SerializeToString()
    return written


def _load(graph: bytes, prefix: str = "routing/", rename_outputs: bool = False) -> onnx.ModelProto:
    model = onnx.load_from_string(graph)
    return onnx.compose.add_prefix(model, prefix, rename_inputs=False, rename_outputs=rename_outputs)


def _if_weighted(expert: bytes, weight: str, prefix: str) -> list[onnx.NodeProto]:
    """Gives the branch's outputs times its weight, or a single zero for each, which the sum broadcasts."""

    def body(name: str, nodes: list[onnx.NodeProto], stored: list[TensorProto]) -> onnx.GraphProto:
        outputs = [helper.make_tensor_value_info(f"{prefix}{name}/{part}", TensorProto.FLOAT, None) for part in SEEN]
        return helper.make_graph(nodes, f"{prefix}{name}", [], outputs, stored)

    own = _load(expert, f"{prefix}own/", rename_outputs=True).graph
    scaled = [helper.make_node("Mul", [f"{prefix}own/{part}", weight], [f"{prefix}run/{part}"]) for part in SEEN]
    zeros = [helper.make_node("Identity", ["zero"], [f"{prefix}skip/{part}"]) for part in SEEN]
    return [
        helper.make_node("Greater", [weight, "zero"], [f"{prefix}wanted"]),
        helper.make_node(
            "If",
            [f"{prefix}wanted"],
            [f"{prefix}{part}" for part in SEEN],
            then_branch=body("run", [*own.node, *scaled], list(own.initializer)),
            else_branch=body("skip", zeros, []),
        ),
    ]
