"""Which products a folder of good photos holds, found without labels, and the word for each."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files

import numpy as np
import torch
from PIL import Image
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn import functional

from flawlens.images import decode
from training.data.samples import Sample
from training.familiarity import spread_out
from training.options import TrainOptions
from training.siglip import Siglip, TextModelError

MOST_PRODUCTS = 32
LANDMARKS = 512
# In the teacher's cosine distance, a product's photos chain together in steps far shorter than this.
GAP = 0.2
# Without a chain, two poses of a rare product may lie further apart. SigLIP's distance tells that they are one.
FEW_PHOTOS, SAME_PRODUCT = 8, 0.2
VOTERS = 6
PROMPT = "a photo of {}"


@dataclass(frozen=True)
class Found:
    names: list[str]
    members: list[list[Sample]]
    # For the photos that voted, the softmax over the product concepts, which the router learns to give.
    shares: Mapping[Sample, Tensor] = field(default_factory=dict)
    unnamed_because: str | None = None


def find_products(good: Sequence[Sample], looks: Tensor, options: TrainOptions) -> Found:
    """`looks` are the teacher's pooled features. A folder of one product needs no text model."""
    groups = _chained(looks)
    if sum(map(len, groups[1:])) < 2:
        return Found([""], [list(good)])
    try:
        siglip = Siglip(options.text_model)
    except TextModelError as error:
        if options.text_model:
            raise
        groups = _merged(groups, looks)
        if len(groups) == 1:
            return Found([""], [list(good)])
        names = [f"product {number + 1}" for number in range(len(groups))]
        return Found(names, [[good[index] for index in group] for group in groups], unnamed_because=str(error))
    groups = _merged(groups, looks, fewest=1, most=2 * MOST_PRODUCTS)
    voters = [index for group in groups for index in group[:: -(-len(group) // VOTERS)]]
    ballots = siglip.photos([_shown(good[index], options) for index in voters])
    embeddings = torch.zeros(len(good), ballots.shape[1])
    embeddings[voters] = ballots
    groups = _merged(groups, embeddings, SAME_PRODUCT)
    members = [[good[index] for index in group] for group in groups]
    if len(groups) == 1:
        return Found([""], members)
    names, concepts = _vote([embeddings[sorted(set(group) & set(voters))] for group in groups], siglip)
    shares = (siglip.sharpness * ballots @ concepts.T).softmax(1)
    return Found(names, members, {good[index]: share for index, share in zip(voters, shares, strict=True)})


def _shown(sample: Sample, options: TrainOptions) -> Image.Image:
    return decode(sample.path).crop(options.region).resize((224, 224))


def _chained(looks: Tensor) -> list[list[int]]:
    """Single linkage on a few landmarks, so that the cost grows only with the number of photos."""
    landmarks = spread_out(looks, LANDMARKS)
    _, labels = connected_components((1 - landmarks @ landmarks.T).numpy() < GAP)
    of_photo = labels[(functional.normalize(looks, dim=1) @ landmarks.T).argmax(1).numpy()]
    return sorted((np.flatnonzero(of_photo == label).tolist() for label in set(of_photo)), key=len, reverse=True)


def _merged(
    groups: list[list[int]], vectors: Tensor, within: float = 0, fewest: int = 2, most: int = MOST_PRODUCTS
) -> list[list[int]]:
    """Small groups join their nearest if it is `within` reach. A lone photo always does: it could set no threshold."""
    groups = [list(group) for group in groups]
    while len(groups) > 1:
        centres = functional.normalize(torch.stack([vectors[group].sum(0) for group in groups]), dim=1)
        distances, nearest = (1 - centres @ centres.T).fill_diagonal_(torch.inf).min(1)
        sizes = torch.tensor([len(group) for group in groups])
        must_join = (sizes < fewest) | ((sizes < FEW_PHOTOS) & (distances < within)) | (len(groups) > most)
        if not must_join.any():
            break
        joining = int(torch.where(must_join, distances, torch.inf).argmin())
        groups[nearest[joining]] += groups[joining]
        del groups[joining]
    return sorted(map(sorted, groups), key=len, reverse=True)


def _vote(ballots: Sequence[Tensor], siglip: Siglip) -> tuple[list[str], Tensor]:
    """Each photo votes for its nearest word, and each group takes its majority; the surest group chooses first.

    One vote over all photos would give a rare product no word, and would give a nut and a screw the same.
    """
    words = files(__package__).joinpath("words.txt").read_text(encoding="utf-8").split()
    texts = siglip.texts([PROMPT.format(word) for word in words])
    winners: dict[int, int] = {}
    for group in sorted(range(len(ballots)), key=lambda group: -float((ballots[group].mean(0) @ texts.T).max())):
        similarity = ballots[group] @ texts.T
        similarity[:, list(winners.values())] = -1
        winners[group] = Counter(similarity.argmax(1).tolist()).most_common(1)[0][0]
    chosen = [winners[group] for group in range(len(ballots))]
    # A word alone fits several products, so its concept also leans towards the photos that chose it.
    concepts = functional.normalize(texts[chosen] + torch.stack([ballot.mean(0) for ballot in ballots]), dim=1)
    return [words[index] for index in chosen], concepts
