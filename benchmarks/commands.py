"""Whole commands, on a small input and on ten times as much.

python -m benchmarks.commands BUNDLE DATA      (DATA has the MVTec layout, and BUNDLE was not made from its test photos)
"""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import typer

from benchmarks.serving import FLAWLENS, run_server, serve_command
from training.data.folders import read_dataset

SMALL = 15


def main(bundle: Path, data: Path) -> None:
    samples = read_dataset(data).test
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as name:
            folder, chosen = Path(name), samples[:: max(1, len(samples) // (SMALL * scale))][: SMALL * scale]
            for sample in chosen:
                for target in (folder / "sorted" / sample.kind, folder / "line"):
                    target.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(sample.path, target / f"{sample.kind}-{sample.path.name}")
            shutil.copytree(bundle, folder / "models/m")
            with run_server(serve_command(folder / "models", folder / "data"), folder / "log") as server:
                http = server.http()
                for sample in chosen:
                    part = http.post("/v1/models/m/inspections", content=sample.path.read_bytes()).json()["id"]
                    http.post(f"/v1/inspections/{part}/review", json={"verdict": "reject"}).raise_for_status()
            for command in (
                "--help",
                "inspect models/m line --json",
                "evaluate models/m sorted",
                f"synthesize sorted --out more --defect crack --each {SMALL * scale}",
                "adapt models/m line --out adapted",
                "export-reviews m --out reviewed",
                "backup --out copy",
            ):
                started = time.perf_counter()
                subprocess.run([FLAWLENS, *command.split()], cwd=folder, check=True, capture_output=True)
                print(f"{len(chosen):4} photos  {time.perf_counter() - started:5.2f} s  {command}", flush=True)


if __name__ == "__main__":
    typer.run(main)
