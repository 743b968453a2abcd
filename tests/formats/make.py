"""Keeps a server's data folder, with its bundles, as this version writes them. Run it when a format changes.

python tests/formats/make.py tests/formats/NAME.tar.xz

The photos are rendered and the backbone's weights are random, so all of it is ours. It judges no real part well.
"""

import importlib.util
import io
import json
import sys
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import timm
import torch
from fastapi.testclient import TestClient
from timm.models._hub import save_for_hf

from app.server import create_app
from app.settings import Settings
from training import loop

KEY = "the-key-of-the-fixture"
MODEL = "/v1/models/flange"


def thinned(fit):
    """Nearly all weights become 0, so that the archive is small."""

    def fit_and_thin(module, batches, loss, schedule, **options):
        fit(module, batches, loss, replace(schedule, steps=min(schedule.steps, 100)), **options)
        for weights in (parameter.data for parameter in module.parameters() if parameter.numel() > 10_000):
            weights *= weights.abs() > weights.abs().flatten().quantile(0.97)

    return fit_and_thin


def main(archive, folder):
    loop.fit = thinned(loop.fit)  # before the recipes import it
    from training.data.folders import read_dataset
    from training.demo.render import render_dataset, render_part
    from training.options import TrainOptions
    from training.pipeline import train

    def photo(seed, defect=None):
        render_part(seed, defect)[0].resize((128, 128)).save(buffer := io.BytesIO(), "JPEG")
        return buffer.getvalue()

    torch.manual_seed(0)
    backbone = timm.create_model("mobilenetv2_035")
    for _ in range(30):  # gives batch norm its statistics
        backbone(torch.randn(4, 3, 64, 64))
    save_for_hf(backbone, folder / "random", safe_serialization=True)
    render_dataset(folder / "photos", good=15, per_defect=1)
    options = TrainOptions(size=128, backbone=str(folder / "random"))
    train(read_dataset(folder / "photos"), folder / "models/flange", options)

    app = create_app(Settings(models=folder / "models", data=folder / "data", admin_key=KEY, audit_rate=0))
    with TestClient(app, headers={"Authorization": f"Bearer {KEY}"}) as api:
        api.post("/v1/keys", json={"name": "line-2", "role": "line"})
        details = {"lot": "größe", "captured_at": "2027-01-01T10:00+02:00"}
        parts = [
            api.post(f"{MODEL}/inspections", content=photo(n, d), params=details) for n, d in enumerate((None, "rust"))
        ]
        if importlib.util.find_spec("training.adaptation"):
            from training.adaptation.step import Request, adapt

            for seed in range(3):
                torch.manual_seed(seed)
                render_part(seed)[0].convert("L").effect_spread(40).resize((128, 128)).save(folder / f"{seed}.png")
            new = Request([], new_products={"frosted": sorted(folder.glob("?.png"))})
            version = adapt(folder / "models/flange", folder / "models/both", new).bundle.version
            assert api.post("/v1/models/both/reload").json()["version"] == version
            parts.append(api.post("/v1/models/both/inspections", content=photo(5, "crack")))
        paths = [f"/v1/inspections/{part.json()['id']}" for part in parts]
        api.post(f"{paths[1]}/interventions", json={"concepts": {"rust": True}})
        api.post(f"{paths[1]}/review", json={"verdict": "reject", "note": "=1+1", "new_defect": "dent"})
        api.put(f"{MODEL}/thresholds", json={"review": 0.3, "reject": 0.9})
        paths += [f"{paths[1]}/interventions", MODEL, "/v1/keys", "/v1/inspections?lot=größe"]
        (folder / "expected.json").write_text(
            json.dumps({path: api.get(path).raise_for_status().json() for path in paths})
        )

    def unowned(entry):
        return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive, "w:xz", preset=9) as packed:
        for name in ("data", "expected.json"):
            packed.add(folder / name, name, filter=unowned)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
