"""CONVAD as published. docs/methods.md lists where it follows the authors' code instead of the paper."""

import math
import random
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms import v2

from flawlens.errors import DataError
from training.backbones import Normalise, channels_first, load_backbone
from training.bottleneck import PREDICTOR_SCHEDULE, Bottleneck, Examples
from training.data.folders import find_datasets, read_dataset
from training.data.samples import Sample
from training.data.splits import by_kind, hold_out
from training.export import OUTPUTS, to_onnx
from training.familiarity import Familiarity
from training.fingerprints import fingerprint
from training.loop import Schedule, fast_math, fit, shuffled_batches, start_run
from training.losses import positive_weights, weighted_bce
from training.options import Paradigm, TrainOptions
from training.photos import Photos, concept_targets
from training.progress import Progress
from training.recipes.paper_networks import (
    FIRST_TRAINABLE,
    TAPS,
    LabelNetwork,
    PaperExtractor,
    feature_layers,
    run_layers,
    tap_distances,
)
from training.recipes.trained import Trained

PARADIGM: Paradigm = "joint"
LEARNING_RATE, BATCH_SIZE = 1e-3, 8
STUDENT_LEARNING_RATE = 5e-3
VALIDATION_SHARE = 0.1
MAX_VALIDATION_GOOD = 100
CACHED_FRAMES = 1000
PRETRAINING_EPOCHS, PRETRAINING_PHOTOS = 5, 100

AUGMENT = v2.Compose(
    [
        v2.RandomHorizontalFlip(0.5),
        v2.RandomVerticalFlip(0.5),
        v2.RandomRotation((-25, 25)),
        v2.ColorJitter(brightness=0.2, contrast=0.2),
    ]
)


class PaperRun:
    def __init__(self, photos: Photos, options: TrainOptions, progress: Progress) -> None:
        self.photos, self.options, self.progress = photos, options, progress
        self.device = start_run(options)
        self.paradigm = options.paradigm or PARADIGM
        self.batch_size = options.batch_size or BATCH_SIZE
        self._frame = lru_cache(CACHED_FRAMES)(photos.frame)
        backbone = load_backbone(options.backbone)
        self.network = PaperExtractor(
            Normalise(backbone, photos.framer.geometry.tile[0]),
            feature_layers(backbone),
            len(photos.concepts),
        )
        self.network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.predictor = LabelNetwork(photos.concepts, self.paradigm == "independent").to(self.device)
        self.train, self.validation = _split(photos, options.seed)

    def run(self) -> Trained:
        if self.options.pretrain_on:
            self._pretrain()
        unseen = self._fit_concepts() if self.photos.concepts else {}
        self._fit_student()
        example = {"image": torch.tensor(self._frame(self.train[0])[None])}
        graph = to_onnx(self.network, example, OUTPUTS)
        return Trained(self.network, self.predictor.cpu().eval(), graph, None, len(self.photos.good), unseen)

    def _images(self, samples: Sequence[Sample], augment: bool = False) -> Tensor:
        frames = [torch.tensor(self._frame(sample)) for sample in samples]
        if augment:
            frames = [AUGMENT(frame.permute(2, 0, 1)).permute(1, 2, 0) for frame in frames]
        return channels_first(self.network.normalise(torch.stack(frames).to(self.device)))

    def _examples(self, samples: Sequence[Sample], inputs: Tensor) -> Examples:
        concepts = torch.from_numpy(concept_targets(self.photos.concepts, samples))
        labels = torch.tensor([[float(sample.defective)] for sample in samples])
        return Examples(inputs, concepts.to(self.device), labels.to(self.device))

    def _draw(self, samples: Sequence[Sample]) -> Iterator[list[Sample]]:
        for indices in shuffled_batches(len(samples), self.batch_size):
            yield [samples[index] for index in indices.tolist()]

    def _chunks(self, samples: Sequence[Sample]) -> list[Sequence[Sample]]:
        return [samples[start : start + BATCH_SIZE] for start in range(0, len(samples), BATCH_SIZE)]

    def _schedule(self, photos: int, learning_rate: float, epochs: int, optimizer: str = "adam") -> Schedule:
        return Schedule(math.ceil(photos / self.batch_size), learning_rate, epochs, optimizer=optimizer)

    def _pooled(self, images: Tensor) -> Tensor:
        """The early layers are frozen, and the later ones train."""
        with fast_math(self.device):
            with torch.no_grad():
                early = self.network.teacher[:FIRST_TRAINABLE](images)
            features: Tensor = self.network.teacher[FIRST_TRAINABLE:](early)
        return features.float().mean((2, 3), keepdim=True)

    def _pretrain(self) -> None:
        """The whole backbone first learns to tell the products of a data set apart."""
        assert self.options.pretrain_on
        products = [read_dataset(root) for root in find_datasets(self.options.pretrain_on)]
        if len(products) < 2:
            raise DataError(f"{self.options.pretrain_on} must hold the folders of at least two products")
        held_out = {fingerprint(sample.path) for sample in self.photos.held_out}
        product_of: dict[Sample, int] = {}
        for index, product in enumerate(products):
            good = [
                sample for sample in product.train if not sample.defective and fingerprint(sample.path) not in held_out
            ]
            product_of |= dict.fromkeys(random.Random(index).sample(good, min(len(good), PRETRAINING_PHOTOS)), index)
        classifier = nn.Linear(self.network.baseline.in_features, len(products)).to(self.device)

        def loss(samples: list[Sample]) -> Tensor:
            with fast_math(self.device):
                logits = classifier(self.network.teacher(self._images(samples, augment=True)).mean((2, 3)))
            return functional.cross_entropy(
                logits.float(), torch.tensor([product_of[s] for s in samples]).to(self.device)
            )

        schedule = self._schedule(len(product_of), LEARNING_RATE / 10, min(self.options.epochs, PRETRAINING_EPOCHS))
        both = nn.ModuleList([self.network.teacher, classifier])
        fit(
            both,
            self._draw(list(product_of)),
            loss,
            schedule,
            stage="Learning the products",
            progress=self.progress,
        )

    def _fit_concepts(self) -> dict[Sample, np.ndarray]:
        network, options = self.network, self.options
        labels = self._examples(self.train, torch.empty(0))
        bottleneck = Bottleneck(
            nn.ModuleList([network.teacher[FIRST_TRAINABLE:], network.heads]),
            lambda images: network.heads(self._pooled(images)).flatten(1),
            self.predictor,
            positive_weights(labels.concepts),
            positive_weights(labels.labels),
        )
        batches = (self._examples(batch, self._images(batch, augment=True)) for batch in self._draw(self.train))
        rate = options.learning_rate or LEARNING_RATE
        schedule = self._schedule(len(self.train), rate, options.epochs, options.optimizer)
        # On good photos alone, the best epoch would be the one that says "absent" most firmly.
        stand_ins = (
            []
            if any(sample.defective for sample in self.validation)
            else (*self.photos.defects, *self.photos.synthetic)
        )
        validation = [
            self._examples(chunk, self._images(chunk)) for chunk in self._chunks([*self.validation, *stand_ins])
        ]
        bottleneck.fit_extractor(self.paradigm, options.concept_weight, batches, schedule, validation, self.progress)

        with torch.no_grad():
            pooled = torch.cat([self._pooled(self._images(chunk)) for chunk in self._chunks(self.train)])
            predicted = self._examples(self.train, network.heads(pooled).flatten(1))
            unseen = torch.cat([bottleneck.logits(batch.inputs) for batch in validation]).cpu().numpy()
        bottleneck.fit_predictor(self.paradigm, predicted)
        fit(
            network.baseline,
            iter(lambda: pooled.flatten(1), None),
            lambda inputs: weighted_bce(network.baseline(inputs), labels.labels, bottleneck.label_weight)[0],
            Schedule(PREDICTOR_SCHEDULE.steps, LEARNING_RATE),
        )
        return {sample: logits for sample, logits in zip(self.validation, unseen, strict=False) if sample.defective}

    def _fit_student(self) -> None:
        network = self.network
        good, validation = ([s for s in samples if not s.defective] for samples in (self.train, self.validation))

        @torch.no_grad()
        def teach(images: Tensor) -> list[Tensor]:
            return run_layers(network.teacher[: TAPS[-1] + 1], images)[0]

        def loss(samples: Sequence[Sample]) -> Tensor:
            images = self._images(samples)
            with fast_math(self.device):
                distances = tap_distances(teach(images), run_layers(network.student, images)[0])
            return torch.stack([distance.mean() for distance in distances]).sum()

        fit(
            network.student,
            self._draw(good),
            loss,
            self._schedule(len(good), STUDENT_LEARNING_RATE, self.options.epochs),
            validate=lambda: sum(float(loss(chunk)) * len(chunk) for chunk in self._chunks(validation)),
            stage="Training the student",
            progress=self.progress,
        )
        with torch.no_grad():
            batches = map(self._images, self._chunks(validation))
            peaks = torch.cat([network.anomaly_map(images, teach(images)).amax((1, 2)) for images in batches])
            looks = [Familiarity.look(teach(self._images(chunk))[1]) for chunk in self._chunks(good[:128])]
        network.visual_centre = peaks.mean()
        network.visual_spread = peaks.std(correction=0).clamp(min=0.05 * float(peaks.mean()))
        network.familiarity = Familiarity(torch.cat(looks))


def _split(photos: Photos, seed: int) -> tuple[list[Sample], list[Sample]]:
    """A defect type with under five photos keeps them all for training."""
    count = min(MAX_VALIDATION_GOOD, max(2, round(VALIDATION_SHARE * len(photos.good))))
    train, validation = hold_out(photos.good, count, seed)
    validation = validation or train[:2]
    for samples in by_kind(photos.defects).values():
        kept, held = hold_out(samples, int(VALIDATION_SHARE * len(samples) + 0.5), seed)
        train += kept
        validation += held
    validated = {sample.group for sample in validation}
    return [*train, *(sample for sample in photos.synthetic if sample.group not in validated)], validation
