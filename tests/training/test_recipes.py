"""One contract for every recipe and paradigm, and what is particular to each."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

from flawlens import DataError, Inspector
from flawlens.bundle import Bundle
from flawlens.images import decode
from flawlens.runtime import Graph
from training import pipeline
from training.backbones import load_backbone
from training.calibration import rates_among
from training.data.folders import read_dataset
from training.data.samples import ConceptSpec
from training.demo.render import render_dataset, render_part
from training.evaluation.evaluate import evaluate
from training.export import ParityError, to_onnx
from training.loop import Schedule, fit
from training.options import DEFAULT_BACKBONE, TrainOptions
from training.photos import prepare_photos
from training.pipeline import train
from training.progress import silent
from training.recipes.teacher import FEATURES, Teacher


@pytest.fixture(scope="module")
def with_normal_concept(training_folder):
    dataset = read_dataset(training_folder)
    samples = [replace(s, concepts={**s.concepts, "whole rim": s.kind != "chip"}) for s in dataset.train]
    return replace(dataset, train=samples, concepts=(*dataset.concepts, ConceptSpec("whole rim", "", "normal")))


@pytest.mark.parametrize("paradigm", ["joint", "sequential", "independent"])
@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_every_recipe_and_paradigm_gives_a_bundle_that_serves(
    recipe, paradigm, with_normal_concept, options, visual_cache, models, start, cracked_photo, unseen_folder
):
    dataset, chosen = with_normal_concept, options.model_copy(update={"paradigm": paradigm})
    if recipe == "paper":
        dataset = replace(dataset, train=[s for n, s in enumerate(dataset.train) if s.defective or n % 4 == 0])
        chosen = TrainOptions(recipe="paper", paradigm=paradigm, epochs=2, size=128)
    manifest = train(dataset, models / "new", chosen, cache=visual_cache).bundle.manifest
    assert [c.name for c in manifest.concepts] == ["chip", "crack", "rust", "scratch", "whole rim", "other"]
    assert all(concept.low < concept.high for concept in manifest.concepts)

    api = start()
    record = api.post("/v1/models/new/inspections", content=cracked_photo).json()
    assert record["score"] == Inspector(models / "new").inspect(cracked_photo).result.score
    assert api.get(f"/v1/inspections/{record['id']}/heatmap.png?concept=crack").status_code == 200
    answered = api.post(f"/v1/inspections/{record['id']}/interventions", json={"concepts": {"rust": True}}).json()
    assert answered["verdict"] == "reject"
    if recipe == "default":
        seen = Inspector(models / "new").inspect(cracked_photo)
        assert seen.intervene({"whole rim": False}).result.score == seen.result.score
        figures = evaluate(models / "new", read_dataset(unseen_folder))[0]
        assert figures.image.auroc.value > 0.95 and figures.concept_mean.auroc.value > 0.85


def test_one_example_of_each_defect_is_enough(training_folder, unseen_folder, options, visual_cache, tmp_path):
    dataset = read_dataset(training_folder)
    few = [s for s in dataset.train if not s.defective] + list(
        {s.kind: s for s in dataset.train if s.defective}.values()
    )
    train(replace(dataset, train=few), tmp_path / "b", options, cache=visual_cache)
    figures = evaluate(tmp_path / "b", read_dataset(unseen_folder))[0]
    assert figures.image.auroc.value > 0.95 and figures.concept_mean.auroc.value > 0.8


def test_good_parts_that_a_model_held_teach_but_do_not_loosen_the_thresholds(training_folder, options):
    dataset = read_dataset(training_folder)

    def held_out(doubted):
        samples = tuple(replace(s, doubted=not s.defective and int(s.path.stem) < doubted) for s in dataset.train)
        photos = prepare_photos(replace(dataset, train=samples), options, silent)
        assert len(photos.good) + len(photos.held_out) == 100
        return photos.held_out

    assert not any(sample.doubted for sample in held_out(60)) and rates_among(held_out(60), options) == options
    assert rates_among(held_out(100), options).hold_rate == 0.5


def test_a_parity_failure_writes_no_bundle(training_folder, options, visual_cache, tmp_path, monkeypatch):
    export = pipeline.export_predictor

    def export_then_drift(predictor, concepts):
        graph = export(predictor, concepts)
        predictor.bias.data += 1
        return graph

    monkeypatch.setattr(pipeline, "export_predictor", export_then_drift)
    with pytest.raises(ParityError, match=r"\.jpg: 'label_logit'"):
        train(read_dataset(training_folder), tmp_path / "b", options, cache=visual_cache)
    assert not list(tmp_path.iterdir())


def test_the_same_seed_gives_the_same_bundle_even_offline(bundle, training_folder, options, tmp_path, monkeypatch):
    (tmp_path / "backbone").mkdir()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(hf_hub_download(DEFAULT_BACKBONE, name), tmp_path / "backbone")
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", None)
    local = options.model_copy(update={"backbone": str(tmp_path / "backbone")})
    again, first = (
        train(read_dataset(training_folder), tmp_path / "b", local).bundle.manifest,
        Bundle.open(bundle).manifest,
    )
    assert (again.checksums, again.thresholds) == (first.checksums, first.thresholds)


def twelve_bits(seed):
    return np.asarray(render_part(seed)[0].convert("L"), np.uint16) << 4


def test_a_small_12_bit_set_whose_int8_model_fails_its_check(tmp_path, monkeypatch):
    (tmp_path / "data/good").mkdir(parents=True)
    for seed in range(12):
        Image.fromarray(twelve_bits(seed)).save(tmp_path / f"data/good/{seed}.tif")
    monkeypatch.setattr(pipeline, "MOST_LOST", -1)
    manifest = train(read_dataset(tmp_path / "data"), tmp_path / "b", TrainOptions(size=128)).bundle.manifest
    assert manifest.training.precision == "float32"
    assert manifest.thresholds.review < manifest.thresholds.reject
    assert Inspector(tmp_path / "b").inspect(twelve_bits(50)).result.reason is None
    assert "too dark" in Inspector(tmp_path / "b").inspect(twelve_bits(50) >> 4).result.reason


def test_region_and_ignore_mask(tmp_path):
    def photo(seed, defect=None, serial="0"):
        canvas = Image.effect_noise((600, 384), 80).convert("RGB")
        canvas.paste(render_part(seed, defect)[0], (200, 0))
        ImageDraw.Draw(canvas).text((206, 4), serial, "white", font_size=16)
        return canvas

    (tmp_path / "data/good").mkdir(parents=True)
    for seed in range(30):
        photo(seed, serial=str(seed * 37)).save(tmp_path / f"data/good/{seed}.bmp")
    mask = Image.new("L", (600, 384))
    mask.paste(255, (202, 0, 270, 28))
    mask.save(tmp_path / "mask.png")
    chosen = TrainOptions(size=224, region=(200, 0, 584, 384), ignore=tmp_path / "mask.png")
    inspector = Inspector(train(read_dataset(tmp_path / "data"), tmp_path / "b", chosen).bundle.folder)
    assert len({inspector.inspect(photo(99, serial=serial)).result.score for serial in ("", "WX88")}) == 1
    left, top, right, bottom = inspector.inspect(photo(99, "rust")).result.regions[0].box
    assert render_part(99, "rust")[1].crop((left - 200, top, right - 200, bottom)).getbbox()


def test_tiling_finds_a_20_pixel_defect_in_8000_by_2000(tmp_path):
    def web(seed):
        texture = gaussian_filter(np.random.default_rng(seed).normal(size=(500, 2000)), (0.7, 2))
        # At much more contrast, the noise of a frame this large has blotches as strong as the defect.
        return Image.fromarray((140 + 20 * texture).astype(np.uint8)).resize((8000, 2000), Image.Resampling.BILINEAR)

    (tmp_path / "data/good").mkdir(parents=True)
    for seed in range(12):
        web(seed).save(tmp_path / f"data/good/{seed}.bmp")
    inspector = Inspector(train(read_dataset(tmp_path / "data"), tmp_path / "b", TrainOptions()).bundle.folder)
    clean = inspector.inspect(web(50)).result
    for x, y in ((5321, 1234), (7975, 5)):
        photo = web(50)
        ImageDraw.Draw(photo).ellipse((x, y, x + 20, y + 20), fill=70)
        result = inspector.inspect(photo).result
        left, top, right, bottom = result.regions[0].box
        assert result.verdict != "pass" and result.score > clean.score
        assert left <= x + 10 <= right and top <= y + 10 <= bottom and right - left < 400


@pytest.mark.parametrize("name", [DEFAULT_BACKBONE, "timm/resnet18.a1_in1k", "timm/vit_small_patch14_dinov2.lvd142m"])
def test_each_kind_of_teacher_exports_features_at_strides_16_and_32(name, cracked_photo):
    image = torch.tensor(np.asarray(decode(cracked_photo).resize((160, 128)))[None])
    teacher = Teacher(load_backbone(name), 100.0, (160, 128))
    fine, coarse = Graph(to_onnx(teacher, {"image": image}, FEATURES)).run(FEATURES, image.numpy())
    assert (fine.shape[2:], coarse.shape[2:]) == ((8, 10), (4, 5))
    assert np.allclose(fine, teacher(image)[0], atol=2e-3)


def test_the_paper_recipe_can_first_learn_the_products(tmp_path):
    for index, name in enumerate(("one", "two")):
        render_dataset(tmp_path / "all" / name, good=10, per_defect=0, first_seed=100 * index)
    plain = TrainOptions(recipe="paper", epochs=1, size=128)
    stems = []
    for chosen in (plain, plain.model_copy(update={"pretrain_on": tmp_path / "all"})):
        written = train(read_dataset(tmp_path / "all/one"), tmp_path / "b", chosen).bundle
        stems.append(safetensors.torch.load(written.read("weights.safetensors"))["extractor.teacher.0.0.weight"])
    assert torch.equal(stems[0], load_backbone(DEFAULT_BACKBONE).conv_stem.weight)
    assert not torch.equal(*stems)


def test_training_stops_early_and_keeps_the_best_epoch():
    layer, seen = torch.nn.Linear(1, 1), []

    def validate():
        seen.append(layer.bias.item())
        return abs(len(seen) - 3)

    fit(
        layer,
        iter(lambda: torch.ones(1), None),
        lambda x: layer(x).sum(),
        Schedule(1, 0.1, epochs=100),
        validate=validate,
    )
    assert (len(seen), layer.bias.item()) == (13, seen[2])
    assert np.diff(seen)[-1] == pytest.approx(np.diff(seen)[0] / 10, rel=0.01)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda good: Image.new("L", (384, 384)).save(good / "black.png"), r"black\.png is blank"),
        (lambda good: shutil.copytree(good, good.with_name("crack")), "both good and defective"),
        (lambda good: [shutil.copy(good / "00000.jpg", path) for path in sorted(good.iterdir())[1:]], "1 different"),
    ],
)
def test_photos_that_would_mislead_training_are_refused(tmp_path, spoil, message):
    render_dataset(tmp_path / "data", good=9, per_defect=0)
    spoil(tmp_path / "data/good")
    with pytest.raises(DataError, match=message):
        train(read_dataset(tmp_path / "data"), tmp_path / "b", TrainOptions())
