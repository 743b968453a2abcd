import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from app.cli import options
from app.cli.display import print_table, show_progress

if TYPE_CHECKING:
    from training.adaptation.step import Adapted, Request


def adapt(
    bundle: Annotated[Path | None, Argument(help="The bundle to start from.")] = None,
    folder: Annotated[Path | None, Argument(help="Unlabelled photos, or a training folder that people sorted.")] = None,
    out: Annotated[Path | None, Option(help="The folder for the new version.")] = None,
    server: Annotated[str | None, Option(help="Learn from this server, with an admin's FLAWLENS_KEY.")] = None,
    model: Annotated[str | None, Option(help="The served model's name.")] = None,
    recent: Annotated[int, Option(min=1, max=10_000, help="How many of the server's last parts to use.")] = 300,
    every: Annotated[float | None, Option(min=0.01, metavar="MINUTES", help="Go on, with this pause.")] = None,
    reference: Annotated[Path | None, Option(help="A folder of known good and defective parts to check on.")] = None,
    new_product: Annotated[
        list[Path] | None, Option(help="Admit a product: a folder of its good photos, which gives it its name.")
    ] = None,
    go_live: Annotated[bool, Option("--go-live", help="Let a server put it live, if it checks as no worse.")] = False,
    seed: options.Seed = None,
) -> None:
    """Make a new version of a model that has learned from recent parts, and check it against the old one."""
    from flawlens.errors import DataError

    from_folder = bundle and out and (folder or new_product) and not (server or model or every)
    if not from_folder and not (server and model and not bundle):
        raise BadParameter("give BUNDLE FOLDER --out BUNDLE2, or --server URL --model NAME")
    if server and not os.environ.get("FLAWLENS_KEY"):
        raise DataError("Set FLAWLENS_KEY to an admin's key for the server")
    if every and new_product:
        raise BadParameter("a product is admitted once, so --new-product cannot go with --every")

    from training.adaptation import step
    from training.adaptation.intake import read_known, read_new_product, read_stream

    stream, known = read_stream(folder) if folder else [], read_known(reference) if reference else []
    admitted: dict[str, list[Path]] = {}
    for path in new_product or ():
        if path.resolve().name in admitted:
            raise BadParameter("each new product's folder needs a name of its own")
        admitted[path.resolve().name], defects = read_new_product(path)
        known += defects
    request = step.Request(stream, known, admitted, allow_live=go_live, seed=abs(seed or 0))
    if bundle and out:
        adapted = step.adapt(bundle, out, request, show_progress)
        _report(adapted)
        print(f"Wrote {out}. In place of a served bundle it {_fate(adapted)}.")
    elif server and model:
        _follow(server, model, recent, every, request, out)


def _follow(server: str, model: str, recent: int, every: float | None, request: "Request", out: Path | None) -> None:
    from flawlens.client import RETRIED_STATUSES, Client, ServiceError
    from training.adaptation.line import Line
    from training.adaptation.step import NothingToLearnError

    with Client(server, os.environ["FLAWLENS_KEY"], timeout=120) as client:
        line = Line(client, model, recent)
        while True:
            try:
                adapted, is_live = line.step(request, out, show_progress)
                _report(adapted)
                print("It is live now." if is_live else "It waits on the models page.", flush=True)
            except (NothingToLearnError, ServiceError) as error:
                if not every or getattr(error, "status", None) not in (None, *RETRIED_STATUSES):
                    raise
                print(error, file=sys.stderr, flush=True)
            if not every:
                return
            time.sleep(60 * every)


def _fate(adapted: "Adapted") -> str:
    return "goes live by itself" if adapted.adaptation.may_go_live else "waits on the models page for an admin"


def _report(adapted: "Adapted") -> None:
    made = adapted.adaptation
    print(
        f"Version {adapted.bundle.version} learned from {made.unlabelled_parts} unlabelled parts, and "
        f"{made.confirmed_good} good and {made.confirmed_defective} defective ones that people confirmed."
    )
    for name in made.admitted:
        print(f"Admitted the product '{name}'.")
    for cause, count in adapted.left_out.items():
        print(f"Left out {count}: {cause}")
    both = (made.before, made.after)
    rows = [
        (f"Held, of {made.checked_good} known good", *(one.good_held for one in both)),
        ("Rejected, of those", *(one.good_rejected for one in both)),
        (f"Held, of {made.checked_defects} reference defects", *(one.defects_held for one in both)),
        ("AUROC", *("n/a" if one.auroc is None else f"{one.auroc:.3f}" for one in both)),
    ]
    print()
    print_table(("", "Before", "After"), rows)
    print(f"\n{made.finding.capitalize()}. {made.because}")
