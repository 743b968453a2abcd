"""Doing without hand labels: concepts from a vision-language model, and synthetic defects."""

import os
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from app.cli import options
from app.cli.display import print_table, show_progress
from app.cli.train import train_options

if TYPE_CHECKING:
    from training.synthesis.generator import Generator

Product = Annotated[str | None, Option(help="What the photos show, for the prompts. [default: the folder's name]")]
GEMINI_MODEL = "gemini-nano-banana-2.1"


def synthesize(
    data: options.Data,
    out: Annotated[Path, Option(help="A new folder, which gets everything in DATA and the new photos.")],
    generator: Annotated[
        Literal["offline", "gemini"], Option(help="'gemini' sends good photos to Google, and needs GEMINI_API_KEY.")
    ] = "offline",
    defect: Annotated[
        list[str] | None, Option(help="Make only this defect, and no transplants. May be repeated.")
    ] = None,
    each: Annotated[
        int | None, Option(min=1, max=1000, help="Photos of each defect, from each generator. [default: 30]")
    ] = None,
    product: Product = None,
    model: Annotated[str, Option(help="Gemini's image model.")] = GEMINI_MODEL,
    seed: options.Seed = None,
    backbone: options.Backbone = None,
) -> None:
    """Make defective photos from good ones, with masks and concept labels."""
    from flawlens.errors import DataError
    from training.data.folders import read_dataset

    chosen, dataset = train_options(None, False, seed=seed, backbone=backbone), read_dataset(data)
    if generator == "gemini" and not os.environ.get("GEMINI_API_KEY"):
        raise DataError("Set GEMINI_API_KEY to your key for Google's Gemini API")

    from training.synthesis.folder import CONTACT_SHEET, write_folder
    from training.synthesis.making import EACH, named_defects, offline_generators
    from training.synthesis.painters import Painted, with_standard_defects

    painted = generator == "offline"
    defects = named_defects(dataset, defect, painted) if defect else with_standard_defects(dataset.concepts)

    def generators() -> "list[Generator]":
        if painted:
            return [Painted(defects)] if defect else offline_generators(dataset, defects, chosen, show_progress)
        from training.synthesis.gemini import Gemini

        return [Gemini(defects, product or dataset.name.replace("_", " "), model, os.environ["GEMINI_API_KEY"])]

    made = write_folder(dataset, out, defects, generators, each or EACH, chosen.seed, show_progress)
    print_table(("Defect", "Synthetic photos"), sorted(Counter(sample.kind for sample in made.samples).items()))
    for reason, count in made.discarded.items():
        print(f"Discarded {count}: {reason}.")
    print(f"\nLook through {out / CONTACT_SHEET}, and delete any photo that is not like your defects.")
    print(f"Next: flawlens train {out} --out BUNDLE")
    if made.stopped_by:
        raise DataError(f"{made.stopped_by} {out} holds the {len(made.samples)} photos made until then.")


def concepts(
    data: options.Data,
    endpoint: Annotated[str, Option(help="An OpenAI-compatible URL, such as http://localhost:11434/v1.")],
    model: Annotated[str, Option(help="A vision-language model that the endpoint serves.")],
    vocabulary: Annotated[
        Path | None, Option(help="The vocabulary to use. It is discovered if missing. [default: DATA/vocabulary.csv]")
    ] = None,
    vocabulary_only: Annotated[bool, Option("--vocabulary-only", help="Stop there, so that you can edit it.")] = False,
    truth: Annotated[Path | None, Option(help="True labels to compare with. [default: your own concepts.csv]")] = None,
    product: Product = None,
    concurrency: Annotated[int, Option(min=1, max=64, help="Requests at a time.")] = 4,
    text_model: options.TextModel = None,
) -> None:
    """Find concepts and label every photo, with a vision-language model. A key goes in FLAWLENS_VLM_KEY."""
    from training.data.labels import LABELLING_CACHE
    from training.labelling.chat import Chat
    from training.labelling.quality import agreement, weak_concepts
    from training.labelling.workspace import Workspace

    work = Workspace(data, vocabulary, truth, product)
    with Chat(endpoint, model, os.environ.get("FLAWLENS_VLM_KEY"), data / LABELLING_CACHE, concurrency) as chat:
        words, source = work.vocabulary(chat, text_model, show_progress)
        print(f"The vocabulary, from {source}:")
        print_table(("Concept", "Kind", "Description"), [(c.name, c.kind, c.description) for c in words])
        if vocabulary_only:
            print("", *work.notes, "Edit it, then run this again without --vocabulary-only.", sep="\n")
            return
        labelled = work.annotate(chat, words, show_progress)

    print(f"\nWrote {labelled.file}: {len(labelled.answers)} photos, model-labelled by {model}.")
    for note in work.notes:
        print(note)
    if weak := weak_concepts(words, work.samples, labelled.labels):
        print("\nConsider taking these out of the vocabulary:")
        print_table(("Concept", "Why"), weak)
    if rows := agreement(words, labelled.answers, work.truth):
        print("\nThe model's answers against the true labels:")
        print_table(("Concept", "Accuracy", "Precision", "Recall"), rows)
