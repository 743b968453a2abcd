import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from app.cli import options
from app.cli.display import show_progress

if TYPE_CHECKING:
    from training.options import TrainOptions
    from training.pipeline import Outcome


def train(
    data: options.Data,
    out: Annotated[Path, Option(help="The bundle folder to write.")],
    recipe: options.Recipe = None,
    seed: options.Seed = None,
    false_reject_rate: Annotated[float | None, Option(help="Share of good parts to reject. [default: 0.01]")] = None,
    hold_rate: Annotated[float | None, Option(help="Share of good parts to hold, in all. [default: 0.05]")] = None,
    region: Annotated[str | None, Option(metavar="L,T,R,B", help="Inspect only this box, in pixels.")] = None,
    ignore: Annotated[Path | None, Option(help="A mask of the photos' size; white is not inspected.")] = None,
    smallest_defect: Annotated[
        float | None, Option(help="In pixels. Large photos are tiled to keep it visible. [default: 20]")
    ] = None,
    backbone: options.Backbone = None,
    large: options.Large = False,
    text_model: options.TextModel = None,
    device: Annotated[Literal["auto", "cpu", "cuda"] | None, Option(help="[default: CUDA when present]")] = None,
    paradigm: options.Paradigm = None,
    epochs: options.Epochs = None,
    pretrain_on: Annotated[Path | None, Option(help="Paper recipe: first learn to tell these products apart.")] = None,
    synthesis: Annotated[bool, Option(help="Add synthetic copies of defects that have few photos.")] = True,
    config: options.Config = None,
) -> None:
    """Train a model on a folder of photos, and write it as a bundle."""
    from training.data.folders import read_dataset

    started = time.perf_counter()
    chosen = train_options(
        config,
        large,
        recipe=recipe,
        seed=seed,
        false_reject_rate=false_reject_rate,
        hold_rate=hold_rate,
        region=region and region.split(","),
        ignore=ignore,
        smallest_defect=smallest_defect,
        backbone=backbone,
        text_model=text_model,
        device=device,
        paradigm=paradigm,
        epochs=epochs,
        pretrain_on=pretrain_on,
    )
    dataset = read_dataset(data)

    from training import pipeline
    from training.synthesis.topping_up import train_topped_up, would_help

    run = train_topped_up if synthesis and would_help(dataset, chosen, show_progress) else pipeline.train
    outcome = run(dataset, out, chosen, show_progress)
    print(summarise(outcome, chosen, time.perf_counter() - started))
    print(f"\nNext: flawlens inspect {out} PHOTOS, or flawlens serve --models {out.parent}")


def train_options(config: Path | None, large: bool, **given: Any) -> "TrainOptions":
    from flawlens.errors import DataError
    from training.options import LARGE_BACKBONE, load_options

    if large and given.get("backbone"):
        raise DataError("--large chooses the backbone, so it cannot go with --backbone")
    return load_options(config, **given | ({"backbone": LARGE_BACKBONE} if large else {}))


def summarise(outcome: "Outcome", asked: "TrainOptions", seconds: float) -> str:
    bundle, manifest = outcome.bundle, outcome.bundle.manifest
    training, promised, measured = manifest.training, manifest.calibration, manifest.training.measured
    defects = ", ".join(f"{count} {kind}" for kind, count in training.defect_photos.items())
    if synthetic := sum(training.synthetic_photos.values()):
        defects = ", ".join(filter(None, [defects, f"{synthetic} synthetic defects"]))
    besides = f", and {defects}" if len(manifest.concepts) > 1 else " alone"
    labeller = f" (model-labelled by {training.labelled_by_model})" if training.labelled_by_model else ""
    lines = [
        f"Wrote {bundle.folder} (version {bundle.version}, {training.precision}) in {seconds:.0f} s.",
        "",
        f"Learned from   {training.good_photos} good photos{besides}",
        f"Concepts       {', '.join(concept.name for concept in manifest.concepts)}{labeller}",
        f"Thresholds     review above {manifest.thresholds.review:.3f}, reject above {manifest.thresholds.reject:.3f},"
        f" set on {promised.good_parts} other good parts",
        f"Good parts     expect {promised.false_reject_rate:.1%} rejected, and {promised.hold_rate:.1%} held in all",
    ]
    if manifest.products:
        found = (f"{p.name} ({p.good_photos + p.held_out} photos)" for p in manifest.products)
        lines.insert(3, f"Products       {', '.join(found)}")
    if tried := measured.get("unseen_defects"):
        lines.append(
            f"Defects        {measured['unseen_defects_held']:.0f} of {tried:.0f} were held when left out of training"
        )
    else:
        lines.append("Defects        the catch rate is not known yet; measure it with 'flawlens evaluate'")
    if carried := measured.get("carried_photos"):
        lines.append(f"Sharing        the bundle holds reduced copies of {carried:.0f} of your photos, for adaptation")
    if 1 / (promised.good_parts + 1) > 1.001 * asked.false_reject_rate:
        lines += [
            "",
            f"{promised.good_parts} held-out parts cannot promise a rate under {1 / (promised.good_parts + 1):.1%}."
            f" Each fifth good photo is held out, and {asked.false_reject_rate:.1%} needs"
            f" {round(1 / asked.false_reject_rate) - 1} of them.",
        ]
    if measured.get("held_out_were_doubted"):
        lines += ["", "These rates are among parts that an earlier model held. On the line they will be far lower."]
    if rare := [p.name for p in manifest.products if p.held_out < 3]:
        lines += ["", f"With so few photos, these products' thresholds are estimates and not rates: {', '.join(rare)}"]
    if outcome.products_unnamed_because:
        lines += ["", f"The products have numbers in place of names. {outcome.products_unnamed_because}"]
    if outcome.unlearnable:
        lines += [
            "",
            f"Left out, since no training photo shows them or none lacks them: {', '.join(outcome.unlearnable)}",
        ]
    if outcome.indistinct:
        lines += [
            "",
            f"No defective photo is labelled 0 for these, so they may fire on any: {', '.join(outcome.indistinct)}",
        ]
    if outcome.suspects:
        lines += [
            "",
            "These good photos look defective. If they are, they have loosened the thresholds: move them and",
        ]
        lines += ["train again.", *(f"  {path}" for path in outcome.suspects)]
    return "\n".join(lines)
