"""anomalib's models with its default settings, fitted on good photos and exported for timing."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from anomalib.models.components.sampling import KCenterGreedy
from anomalib.models.image.padim.torch_model import PadimModel
from anomalib.models.image.patchcore.torch_model import PatchcoreModel
from anomalib.models.image.stfpm.loss import STFPMLoss
from anomalib.models.image.stfpm.torch_model import STFPMModel
from PIL import Image
from torch import Tensor, nn

from benchmarks.peer_runtime import SIDE, prepare
from training.data.samples import Sample
from training.export import to_onnx

LAYERS = ["layer1", "layer2", "layer3"]
BATCH = 8


def _batches(samples: Sequence[Sample]) -> Iterator[Tensor]:
    for start in range(0, len(samples), BATCH):
        yield torch.from_numpy(np.concatenate([prepare(Image.open(s.path)) for s in samples[start : start + BATCH]]))


def use_quick_coreset() -> None:
    """The same greedy selection as anomalib's, from a matrix product. Its fit time then says nothing of anomalib."""

    def select(self: KCenterGreedy) -> list[int]:
        self.model.fit(self.embedding)
        points = self.model.transform(self.embedding)
        squares, chosen = points.square().sum(1), [int(torch.randint(len(points), (1,)))]
        distances, settled = torch.full_like(squares, torch.inf), 0
        while len(chosen) < self.coreset_size:
            centres, settled = chosen[settled:], len(chosen)
            for rows in torch.arange(len(points)).split(16384):
                some = slice(rows[0], rows[-1] + 1)
                nearest = torch.addmm(squares[centres], points[some], points[centres].T, alpha=-2).amin(1)
                distances[some] = distances[some].minimum(nearest + squares[some])
            # Distances only fall, so while the best of the farthest few is still beyond the rest, it is the next pick.
            far, candidates = distances.topk(min(len(points), 4096))
            bound, near = float(far[-1]), points[candidates]
            while len(chosen) < self.coreset_size and (far.max() > bound or len(chosen) == settled):
                chosen.append(best := int(candidates[far.argmax()]))
                far = far.minimum(torch.addmv(squares[candidates], near, points[best], alpha=-2) + squares[best])
        return chosen

    KCenterGreedy.select_coreset_idxs = select


_FEATURES: dict[int, dict[str, Tensor]] = {}


def _remembering(extract: Callable[[Tensor], dict[str, Tensor]]) -> Callable[[Tensor], dict[str, Tensor]]:
    """Several fits on overlapping photos then run the backbone on each only once."""

    def remembering(batch: Tensor) -> dict[str, Tensor]:
        keys = [hash(image.numpy().tobytes()) for image in batch]
        _FEATURES.update({k: extract(image[None]) for k, image in zip(keys, batch, strict=True) if k not in _FEATURES})
        return {layer: torch.cat([_FEATURES[key][layer] for key in keys]) for layer in LAYERS[1:]}

    return remembering


def fit_peer(name: str, good: Sequence[Sample], stfpm_epochs: int, remember_features: bool = False) -> nn.Module:
    torch.manual_seed(0)
    if name == "STFPM":
        return _fit_stfpm(good, stfpm_epochs)
    model = PatchcoreModel(LAYERS[1:], "wide_resnet50_2") if name == "PatchCore" else PadimModel("resnet18", LAYERS)
    if remember_features:
        model.feature_extractor.forward = _remembering(model.feature_extractor.forward)
    model.train()
    with torch.no_grad():
        for batch in _batches(good):
            model(batch)
        model.subsample_embedding(0.01) if name == "PatchCore" else model.fit()
    return model.eval()


def _fit_stfpm(good: Sequence[Sample], epochs: int) -> nn.Module:
    model, loss = STFPMModel(LAYERS, "resnet18").train(), STFPMLoss()
    optimizer = torch.optim.SGD(model.student_model.parameters(), lr=0.4, momentum=0.9, weight_decay=0.001)
    for _ in range(epochs):
        for batch in _batches([good[index] for index in torch.randperm(len(good))]):
            optimizer.zero_grad()
            loss(*model(batch)).backward()
            optimizer.step()
    return model.eval()


class _ScoreAndMap(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        output = self.model(image)
        return output.pred_score, output.anomaly_map


@torch.no_grad()
def score_peer(model: nn.Module, samples: Sequence[Sample]) -> tuple[np.ndarray, list[np.ndarray]]:
    scores, maps = zip(*map(_ScoreAndMap(model), _batches(samples)), strict=True)
    return torch.cat(scores).flatten().numpy(), list(torch.cat(maps)[:, 0].numpy())


def export_peer(model: nn.Module, file: Path) -> None:
    file.write_bytes(to_onnx(_ScoreAndMap(model), {"image": torch.zeros(1, 3, SIDE, SIDE)}, ["score", "map"]))
