"""The default recipe's frozen teacher: a fine feature map at stride 16, and a coarse one at stride 32."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from timm.models.efficientnet import EfficientNet
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from flawlens.errors import FlawlensError
from flawlens.images import Pixels
from flawlens.parallel import parallel_map
from flawlens.runtime import Graph
from training.backbones import Normalise, channels_first
from training.export import to_onnx
from training.loop import fast_math
from training.quantise import quantise

Item = TypeVar("Item")

FINE_STRIDE = 16
CHUNK = 16
FEATURES = ("fine", "coarse")


class _PackedStem(nn.Module):
    """The first 3x3 convolution of stride 2, with the same result, on (n, H, W, 3) read as (n, H, W/4, 12).

    INT8 kernels need channels in fours, and take four times as long on three. No pixel is moved.
    """

    def __init__(self, stem: nn.Conv2d, norm: Any) -> None:
        super().__init__()
        fused = fuse_conv_bn_eval(stem, norm)
        assert fused.bias is not None
        # Two groups of four pixels go in, and two output pixels come out.
        weight = torch.zeros(2, stem.out_channels, 3, 3, 8)
        weight[0, ..., 3:6] = weight[1, ..., 5:8] = fused.weight.detach()
        self.weight = nn.Parameter(weight.flatten(0, 1).unflatten(3, (2, 4)).permute(0, 4, 1, 2, 3).flatten(1, 2))
        self.bias = nn.Parameter(fused.bias.detach().repeat(2))
        self.activation = norm.act

    def forward(self, pixels: Tensor) -> Tensor:
        count, height, width, _ = (int(length) for length in pixels.shape)
        packed = functional.pad(channels_first(pixels.view(count, height, width // 4, 12)), (1, 0, 1, 0))
        pairs = self.activation(functional.conv2d(packed, self.weight, self.bias, stride=(2, 1)))
        return channels_first(pairs.permute(0, 2, 3, 1).reshape(count, height // 2, width // 2, -1))


class _Stages(nn.Module):
    """MobileNets and EfficientNets, cut after the first stage at stride 32: later ones cost time and add little."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        fine_stages = next(info["stage"] for info in backbone.feature_info if info["reduction"] == FINE_STRIDE)
        self.fine = nn.Sequential(_PackedStem(backbone.conv_stem, backbone.bn1), *backbone.blocks[:fine_stages])
        self.coarse = backbone.blocks[fine_stages]

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        fine = self.fine(x)
        return fine, self.coarse(fine)


class _Tokens(nn.Module):
    """Vision transformers, at the size that gives one token for each fine cell."""

    def __init__(self, backbone: Any, size: tuple[int, int]) -> None:
        super().__init__()
        patch = backbone.patch_embed.patch_size[0]
        self.size = (size[1] // FINE_STRIDE * patch, size[0] // FINE_STRIDE * patch)
        backbone.set_input_size(img_size=self.size)
        depth = len(backbone.blocks)
        self.taps = [depth // 2 - 1, 3 * depth // 4 - 1]
        backbone.prune_intermediate_layers(self.taps)
        self.backbone = backbone

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = functional.interpolate(channels_first(x), self.size, mode="bilinear")
        middle, late = self.backbone.forward_intermediates(x, self.taps, norm=True, intermediates_only=True)
        return middle, functional.avg_pool2d(late, 2)


class _Pyramid(nn.Module):
    def __init__(self, backbone: Any) -> None:
        super().__init__()
        strides = [info["reduction"] for info in getattr(backbone, "feature_info", ())]
        if strides[-2:] != [FINE_STRIDE, 2 * FINE_STRIDE] or not hasattr(backbone, "forward_intermediates"):
            raise FlawlensError("The backbone must be a vision transformer, or give features at strides 16 and 32")
        self.backbone = backbone

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        fine, coarse = self.backbone.forward_intermediates(channels_first(x), 2, intermediates_only=True)
        return fine, coarse


class Teacher(nn.Module):
    def __init__(self, backbone: nn.Module, brightness: float, size: tuple[int, int]) -> None:
        super().__init__()
        self.normalise = Normalise(backbone, size[0], brightness)
        self.body: nn.Module
        if isinstance(backbone, EfficientNet) and backbone.conv_stem.padding == (1, 1):
            self.body = _Stages(backbone)
        elif isinstance(backbone, VisionTransformer):
            self.body = _Tokens(backbone, size)
        else:
            self.body = _Pyramid(backbone)
        self.requires_grad_(False).eval()

    @property
    def quantises_well(self) -> bool:
        """Smooth activations and attention lose too much in 8 bits, and gain no speed."""
        return not any(isinstance(module, nn.SiLU | nn.GELU | nn.Hardswish) for module in self.modules())

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        features: tuple[Tensor, Tensor] = self.body(self.normalise(image))
        return features


@dataclass(frozen=True)
class Features:
    fine: Tensor
    coarse: Tensor

    @classmethod
    def collect(cls, pairs: Iterable[tuple[Tensor, Tensor]]) -> "Features":
        fine, coarse = (
            torch.cat(part).contiguous(memory_format=torch.channels_last) for part in zip(*pairs, strict=True)
        )
        return cls(fine, coarse)

    def __len__(self) -> int:
        return len(self.fine)

    def chunks(self, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        for fine, coarse in zip(self.fine.split(CHUNK), self.coarse.split(CHUNK), strict=True):
            yield fine.to(device, torch.float32), coarse.to(device, torch.float32)


class Reader(Protocol):
    def read(self, make: Callable[[Item], Pixels], items: Iterable[Item]) -> Iterable[tuple[Tensor, Tensor]]:
        """Features of each item's tile, each (1, c, h, w) in half precision."""


class GraphReader:
    def __init__(self, teacher: bytes) -> None:
        self._graph = Graph(teacher)

    def read(self, make: Callable[[Item], Pixels], items: Iterable[Item]) -> Iterable[tuple[Tensor, Tensor]]:
        outputs = parallel_map(lambda item: self._graph.run(self._graph.outputs, make(item)[None]), items)
        return ((_half(fine), _half(coarse)) for fine, coarse in outputs)


class FeatureReader:
    """Runs the teacher as it will be served, so that the student learns INT8's rounding as normal."""

    def __init__(self, teacher: Teacher, tiles: Sequence[Pixels], int8: bool, device: torch.device) -> None:
        self.teacher, self.device = teacher, device
        self.float_graph = to_onnx(teacher, {"image": torch.tensor(tiles[0][None])}, FEATURES)
        self.int8_graph = quantise(self.float_graph, tiles) if int8 else None
        self._graph = GraphReader(self.int8_graph) if self.int8_graph else None

    def read(self, make: Callable[[Item], Pixels], items: Iterable[Item]) -> Iterable[tuple[Tensor, Tensor]]:
        if self._graph:
            return self._graph.read(make, items)
        self.teacher.to(self.device)
        return map(self._in_torch, map(make, items))

    def _in_torch(self, tile: Pixels) -> tuple[Tensor, Tensor]:
        with fast_math(self.device):
            fine, coarse = self.teacher(torch.tensor(tile[None], device=self.device))
        return fine.half().cpu(), coarse.half().cpu()


def _half(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values).half()
