"""One bundle for a common and a rare product. All are rendered."""

import shutil

import numpy as np
import pytest
import torch

from flawlens import Inspector
from tests.support import encode, woven
from training.data.folders import read_dataset
from training.data.samples import Sample
from training.demo.render import render_dataset, render_part
from training.options import TrainOptions
from training.pipeline import train
from training.products import discovery
from training.products.poses import lies_at_any_angle


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    render_dataset(folder / "data", good=40, per_defect=2)
    for seed in range(3):
        woven(seed).save(folder / f"data/good/w{seed}.png")
    return train(read_dataset(folder / "data"), folder / "line", TrainOptions(size=192)).bundle


def test_each_product_is_found_named_and_judged_by_its_own_scale(mixed):
    flange, cloth = mixed.manifest.products
    assert [(p.good_photos, p.held_out) for p in (flange, cloth)] == [(32, 8), (2, 1)]
    assert cloth.name in ("carpet", "cloth", "denim", "fabric", "mesh", "grid") and flange.name != cloth.name
    inspector = Inspector(mixed)
    for product, good, bad in (
        (flange, [render_part(seed)[0] for seed in range(500, 510)], render_part(510, "rust")[0]),
        (cloth, [woven(seed) for seed in range(10, 20)], woven(20, torn=True)),
    ):
        results = [inspector.inspect(photo).result for photo in (*good, bad)]
        assert {(r.products[0].name, r.products[0].probability > 0.9) for r in results} == {(product.name, True)}
        assert [r.verdict for r in results[:-1]].count("pass") >= 7 and results[-1].verdict != "pass"


def test_a_product_that_was_never_seen_is_held_whatever_the_answers(mixed):
    rings = (128 + 100 * np.sign(np.sin(np.hypot(*np.mgrid[-90:294, -40:344]) / 5))).astype(np.uint8)
    inspection = Inspector(mixed).inspect(rings)
    assert "does not look like" in inspection.result.reason
    assert inspection.intervene({c.name: False for c in mixed.manifest.concepts}).result.verdict == "review"


def test_the_server_keeps_the_products_and_shows_the_right_good_part(mixed, models, start):
    shutil.copytree(mixed.folder, models / "line")
    record = start().post("/v1/models/line/inspections", content=encode(woven(30))).json()
    api = start()
    explained = api.get(f"/v1/inspections/{record['id']}/explanation").json()
    assert explained["record"] == record and record["products"][0]["name"] == mixed.manifest.products[1].name
    assert explained["references"] == [mixed.manifest.products[1].reference]
    assert api.get(f"/v1/models/line/versions/{mixed.version}/{explained['references'][0]}").status_code == 200
    answered = api.post(f"/v1/inspections/{record['id']}/interventions", json={"concepts": {"rust": True}}).json()
    assert answered["verdict"] == "reject"


def test_one_product_and_a_stray_photo_need_no_text_model_and_several_can_do_without(tmp_path, monkeypatch):
    monkeypatch.setattr("training.siglip.DEFAULT_TEXT_MODEL", str(tmp_path))
    samples = [Sample(tmp_path / str(n), "good", str(n)) for n in range(13)]
    looks = torch.eye(8)[[0] * 10 + [1] * 3] + 0.01 * torch.randn(13, 8, generator=torch.Generator().manual_seed(0))
    one = discovery.find_products(samples[:11], looks[:11], TrainOptions())
    assert (one.members, one.unnamed_because) == ([samples[:11]], None)
    two = discovery.find_products(samples, looks, TrainOptions())
    assert (two.names, two.members) == (["product 1", "product 2"], [samples[:10], samples[10:]])
    assert "--text-model" in two.unnamed_because


def test_only_a_part_that_is_seen_turned_is_learned_at_every_angle():
    def key(angle):
        picture = render_part(1)[0]
        picture.paste(0, (0, 0, 150, 250))
        return np.asarray(picture.rotate(angle))

    assert lies_at_any_angle([key(0), key(70)]) and not lies_at_any_angle([key(0), key(3)])
