"""Asking which concepts each photo shows. The model is not told the label, which concepts would only copy."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field, StrictBool, create_model

from flawlens.errors import ImageError
from training.data.samples import ConceptSpec, Sample
from training.labelling.chat import Chat
from training.labelling.discovery import STRICT_SCHEMA
from training.progress import Progress

Answers = dict[Sample, dict[str, bool]]

ANNOTATE = """This is a quality inspection photo of a {product}. It may or may not have a defect.
For each concept below, say whether this photo shows it. Judge only by what you can see.

{concepts}

Reply as a JSON object with every concept's name as a key, and true or false as its value."""


def annotate(
    chat: Chat, samples: Sequence[Sample], concepts: Sequence[ConceptSpec], product: str, progress: Progress
) -> Answers:
    """A photo that got no whole, well-formed reply is left out."""
    fields: dict[str, Any] = {f"c{n}": (StrictBool, Field(alias=c.name)) for n, c in enumerate(concepts)}
    shape = create_model("Annotation", __config__=STRICT_SCHEMA, **fields)
    prompt = ANNOTATE.format(product=product, concepts="\n".join(f"{c.name}: {c.description}" for c in concepts))

    def ask(sample: Sample) -> dict[str, bool] | None:
        try:
            reply = chat.ask(prompt, shape, sample.path)
        except ImageError as error:
            chat.last_failure = str(error)
            return None
        return reply.model_dump(by_alias=True) if reply else None

    replies = progress(chat.map(ask, samples), "Labelling photos", len(samples))
    return {sample: reply for sample, reply in zip(samples, replies, strict=True) if reply}
