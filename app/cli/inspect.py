import json
import os
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

from typer import Argument, BadParameter, Exit, Option

from app.cli import options
from app.cli.display import print_table

if TYPE_CHECKING:
    from flawlens.inspector import Inspector
    from flawlens.result import Result

    Outcomes = Iterator[tuple[str, Result | str]]

FILES_IN_A_RAY_JOB = 32


def inspect(
    bundle: options.BundleFolder,
    photos: Annotated[list[Path], Argument(help="Files, or folders to search.")],
    as_json: Annotated[bool, Option("--json", help="One line of JSON for each photo.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="CSV, with a column for each concept.")] = False,
    overlays: Annotated[Path | None, Option(help="Write each photo with its heatmap into this folder.")] = None,
    provider: options.Provider = None,
    ray: options.Ray = None,
) -> None:
    """Inspect photos with a bundle. Exits with 1 if any could not be read."""
    from app.cli.cluster import on_ray
    from flawlens.batch import BatchJob
    from flawlens.bundle import Bundle
    from flawlens.images import expand_folders
    from flawlens.parallel import parallel_map
    from flawlens.runtime import CPU_PROVIDER

    if as_json and as_csv:
        raise BadParameter("choose one of --json and --csv")
    files = expand_folders(photos)
    common = os.path.commonpath([file.absolute().parent for file in files]) if overlays else ""
    version, threads = Bundle.open(bundle).version, 1 if len(files) > 1 else None
    job = BatchJob(bundle.absolute(), version, provider or CPU_PROVIDER, threads, Path.cwd(), overlays, common)
    each, failures = FILES_IN_A_RAY_JOB if ray else 1, []

    def noting_failures(done: "Iterator[list[tuple[str, Result | str]]]") -> "Outcomes":
        for file, result in chain.from_iterable(done):
            if isinstance(result, str):
                failures.append(file)
                print(f"Error: {result}", file=sys.stderr)
            yield file, result

    write = _write_json if as_json else _write_csv if as_csv else _write_table
    out = sys.stdout
    with on_ray(ray, 1, parallel_map) as spread:
        write(
            job.inspector, noting_failures(spread(job, (files[n : n + each] for n in range(0, len(files), each)))), out
        )
    if failures:
        raise Exit(1)


def _write_json(_inspector: "Inspector", outcomes: "Outcomes", out: TextIO) -> None:
    for file, result in outcomes:
        fields = {"error": result} if isinstance(result, str) else result.model_dump(mode="json")
        print(json.dumps({"file": file, **fields}), file=out)


def _write_csv(inspector: "Inspector", outcomes: "Outcomes", out: TextIO) -> None:
    from flawlens.spreadsheet import csv_line

    names = [concept.name for concept in inspector.manifest.concepts]
    out.write(csv_line(["file", "verdict", "score", "visual_score", "reason", *(f"p({n})" for n in names)]))
    for file, result in outcomes:
        if isinstance(result, str):
            cells: list[object] = ["error", None, None, result, *[None] * len(names)]
        else:
            probabilities = {concept.name: concept.probability for concept in result.concepts}
            cells = [
                result.verdict,
                result.score,
                result.visual_score,
                result.reason,
                *map(probabilities.get, names),
            ]
        out.write(csv_line([file, *cells]))


def _write_table(inspector: "Inspector", outcomes: "Outcomes", out: TextIO) -> None:
    defects = {concept.name for concept in inspector.manifest.concepts if concept.kind == "defect"}

    def row(file: str, result: "Result | str") -> tuple[str, str, str, str]:
        if isinstance(result, str):
            return file, "error", "", "could not be read"
        likeliest = sorted((c for c in result.concepts if c.name in defects), key=lambda c: -c.probability)[:3]
        why = "" if result.verdict == "pass" else ", ".join(f"{c.name} {c.probability:.0%}" for c in likeliest)
        return file, result.verdict, f"{result.score:.3f}", result.reason or why

    rows = [row(*outcome) for outcome in outcomes]
    print_table(("File", "Verdict", "Score", "Why"), rows, out)
    verdicts = [verdict for _, verdict, *_ in rows]
    print("\n" + ", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in sorted(set(verdicts))), file=out)
