"""From a sample of the photos to a vocabulary: name concepts, group them, and drop near-duplicates."""

import json
import math
import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from flawlens.manifest import RESERVED_NAMES
from flawlens.spreadsheet import fold
from training.data.labels import spoken
from training.data.samples import GOOD, ConceptSpec, Sample
from training.data.splits import by_kind
from training.labelling.chat import Chat, EndpointError
from training.progress import Progress
from training.siglip import Siglip

SAMPLE_SHARE, MOST_SAMPLED_EACH = 0.05, 100
NAMED_EACH = 5
GROUPED_AT_ONCE = 40  # Ollama's context may be as short as 4,000 tokens
MOST_CONCEPTS = 40
UNSPECIFIC = (*RESERVED_NAMES, "anomaly", "bad", "defect", "defective", "ng", "nok", "reject")
# SigLIP puts opposites such as "smooth surface" and "rough surface" at up to 0.88.
SAME_MEANING = 0.92

DISCOVER = """This is a quality inspection photo of a {product}. {state}
First describe in one or two sentences what you can see on the {product} itself.
Then, from your description, name up to five visual concepts that an inspector could check on another photo.
Each is two or three words. Leave out the background, the lighting, and anything that cannot be seen.
Reply as JSON with the keys "description" and "concepts"."""

GROUP = """Inspectors wrote these phrases about photos of a {product}. Put phrases that mean the same into one group.
Give each group a short name, and one sentence that tells an inspector what to look for.
Keep opposites apart, and use every phrase once, spelt as it is given. Reply as JSON.

Phrases: ["torn seam", "even weave", "split stitching", "regular weave pattern"]
{{"groups": [{{"members": ["torn seam", "split stitching"], "name": "open seam", \
"description": "The stitching has come apart."}}, {{"members": ["even weave", "regular weave pattern"], \
"name": "even weave", "description": "The threads are evenly spaced."}}]}}

Phrases: ["missing label", "no sticker", "label present"]
{{"groups": [{{"members": ["missing label", "no sticker"], "name": "missing label", \
"description": "There is no label."}}, {{"members": ["label present"], "name": "label present", \
"description": "The label is in its place."}}]}}

Phrases: {phrases}"""


def _at_most(count: int) -> BeforeValidator:
    """The schema asks for a limit, and a reply that runs over is cut to it."""
    return BeforeValidator(lambda value: value[:count] if isinstance(value, str | list) else value)


Phrase = Annotated[str, Field(max_length=60), _at_most(60)]
Sentence = Annotated[str, Field(max_length=400), _at_most(400)]
STRICT_SCHEMA = ConfigDict(json_schema_extra={"additionalProperties": False})


class Sighting(BaseModel):
    model_config = STRICT_SCHEMA

    description: Sentence
    concepts: Annotated[list[Phrase], Field(max_length=NAMED_EACH), _at_most(NAMED_EACH)]


class Group(BaseModel):
    model_config = STRICT_SCHEMA

    members: list[Phrase] = Field(max_length=GROUPED_AT_ONCE)
    name: Phrase
    description: Sentence


class Grouping(BaseModel):
    model_config = STRICT_SCHEMA

    groups: list[Group] = Field(max_length=GROUPED_AT_ONCE)


@dataclass
class _Candidate:
    description: str = ""
    seen_on: set[Sample] = field(default_factory=set)


def _phrase(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text.casefold()))


def choose_sample(train: Sequence[Sample], test: Sequence[Sample]) -> list[Sample]:
    """Of every type. Test photos stand in only for a type that has no training photo."""
    kinds = by_kind(s for s in test if not s.synthetic) | by_kind(s for s in train if not s.synthetic)
    return [
        sample
        for samples in kinds.values()
        for sample in random.Random(0).sample(samples, min(MOST_SAMPLED_EACH, math.ceil(SAMPLE_SHARE * len(samples))))
    ]


def discover(
    chat: Chat, sample: Sequence[Sample], product: str, text_model: str | None, progress: Progress
) -> list[ConceptSpec]:
    def look(one: Sample) -> Sighting | None:
        defect = f'It was rejected for the defect "{_phrase(one.kind)}": concentrate on that.'
        state = defect if one.defective else "It has no defect."
        return chat.ask(DISCOVER.format(product=product, state=state), Sighting, one.path)

    found: dict[str, _Candidate] = {}
    for one, reply in zip(sample, progress(chat.map(look, sample), "Discovering concepts", len(sample)), strict=True):
        for phrase in map(_phrase, reply.concepts if reply else ()):
            found.setdefault(phrase, _Candidate()).seen_on.add(one)
    grouped = _group(chat, found, product, progress)
    names = [name for name in grouped if name not in (GOOD, *RESERVED_NAMES)]
    if not names:
        raise EndpointError(f"'{chat.model}' named no concept: {chat.last_failure or 'its lists were empty'}")
    good = sum(not one.defective for one in sample)

    def describe(name: str) -> ConceptSpec:
        seen_on = grouped[name].seen_on
        on_good = sum(not one.defective for one in seen_on)
        is_defect = (len(seen_on) - on_good) * max(good, 1) > 2 * on_good * (len(sample) - good)
        description = " ".join(grouped[name].description.split()) or spoken(name)
        return ConceptSpec(name.replace(" ", "_"), description, "defect" if is_defect else "normal")

    ranked = [describe(name) for name in sorted(names, key=lambda name: -len(grouped[name].seen_on))]
    # The folders' names are a person's concepts. They stay, also for a type that the model had nothing to say of.
    kinds = {fold(one.kind): one.kind for one in sample if one.defective and fold(one.kind) not in UNSPECIFIC}
    own = [ConceptSpec(kind, spoken(kind), "defect") for kind in kinds.values()]
    ranked = [*own, *(concept for concept in ranked if fold(concept.name) not in kinds)]
    distinct = without_near_duplicates(ranked, Siglip(text_model)) if len(ranked) > 1 else ranked
    return _share_places(list(dict.fromkeys([*own, *distinct])))


def _group(chat: Chat, found: dict[str, _Candidate], product: str, progress: Progress) -> dict[str, _Candidate]:
    """A phrase that a reply leaves out, or a whole batch whose reply fails, stays as it is."""
    phrases = sorted(filter(None, found))
    batches = [phrases[start : start + GROUPED_AT_ONCE] for start in range(0, len(phrases), GROUPED_AT_ONCE)]

    def ask(batch: list[str]) -> Grouping | None:
        return chat.ask(GROUP.format(product=product, phrases=json.dumps(batch, ensure_ascii=False)), Grouping)

    placed: dict[str, Group] = {}
    for reply in progress(chat.map(ask, batches), "Grouping concepts", len(batches)):
        for group in reply.groups if reply else ():
            placed |= {_phrase(member): group for member in group.members if _phrase(group.name)}
    grouped: dict[str, _Candidate] = {}
    for phrase in phrases:
        name, description = (placed[phrase].name, placed[phrase].description) if phrase in placed else (phrase, "")
        candidate = grouped.setdefault(_phrase(name), _Candidate())
        candidate.description = candidate.description or description
        candidate.seen_on |= found[phrase].seen_on
    return grouped


def without_near_duplicates(ranked: Sequence[ConceptSpec], siglip: Siglip) -> list[ConceptSpec]:
    """Of two that mean the same, the earlier stays. A defect is never a duplicate of a normal concept."""
    embeddings = siglip.texts([concept.name.replace("_", " ") for concept in ranked])
    kept: list[int] = []
    for index, concept in enumerate(ranked):
        rivals = [other for other in kept if ranked[other].kind == concept.kind]
        if not (embeddings[rivals] @ embeddings[index] > SAME_MEANING).any():
            kept.append(index)
    return [ranked[index] for index in kept]


def _share_places(ranked: Sequence[ConceptSpec]) -> list[ConceptSpec]:
    """Most sampled photos are good, so by count alone normal concepts would crowd out the defects."""
    seen: Counter[str] = Counter()
    places = []
    for concept in ranked:
        seen[concept.kind] += 1
        places.append(seen[concept.kind] * (1 if concept.kind == "defect" else 3))
    chosen = sorted(range(len(ranked)), key=places.__getitem__)[:MOST_CONCEPTS]
    return sorted((ranked[index] for index in chosen), key=lambda concept: (concept.kind, concept.name))
