import base64
import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from scipy import ndimage

from flawlens import DataError, FlawlensError, Inspector
from flawlens.images import decode
from tests.support import encode, flawlens, scripted_server
from training.data.folders import read_dataset
from training.data.samples import ConceptSpec
from training.demo.render import DEFECTS, render_dataset, render_part
from training.evaluation.evaluate import evaluate
from training.pipeline import train
from training.progress import silent
from training.synthesis import gemini
from training.synthesis.folder import write_folder
from training.synthesis.generator import Discarded
from training.synthesis.making import named_defects, synthesize
from training.synthesis.painters import PAINTERS, Painted, painter_for, with_standard_defects
from training.synthesis.topping_up import train_topped_up, would_help
from training.synthesis.transplant import Transplanted, locate_defect

STANDARD = with_standard_defects([])
PHOTO = render_part(1)[0]
METAL = ndimage.binary_dilation(np.asarray(PHOTO.convert("L")) > 80, iterations=8)


@settings(max_examples=40)
@given(st.sampled_from(list(PAINTERS)), st.integers(0, 10**6), st.sampled_from(["L", "RGB"]))
def test_a_painted_defect_lies_on_the_part_and_inside_its_mask(kind, seed, mode):
    photo = PHOTO.convert(mode)
    try:
        made = Painted(STANDARD).make(photo, kind, np.random.default_rng(seed))
    except Discarded:
        return
    change = np.abs(np.atleast_3d(made.picture).astype(int) - np.atleast_3d(photo)).max(axis=2)
    assert (made.picture.size, made.picture.mode) == (photo.size, mode)
    assert not change[~METAL].any()
    assert np.array_equal(change > 8, made.mask) and np.any(made.mask)
    assert made.concepts == {name: name == kind for name in PAINTERS}


def test_the_users_own_names_choose_the_painter():
    names = ["Deep scratches", "blowhole", "broken_edge", "red spot", "hairline crack", "missing hole", "pitch"]
    assert list(map(painter_for, names)) == ["scratch", "hole", "chip", "stain", "crack", None, None]


def test_a_real_defect_is_found_without_a_mask_and_lands_where_it_belongs(good_only_bundle, training_folder):
    donor = next(sample for sample in read_dataset(training_folder).train if sample.kind == "chip")
    mask = locate_defect(Inspector(good_only_bundle), donor)
    assert (np.asarray(mask) & np.asarray(decode(donor.mask).convert("1"))).any()
    for seed in range(3):
        made = Transplanted({donor: mask}).make(PHOTO, "chip", np.random.default_rng(seed))
        from_centre = np.hypot(*(np.argwhere(np.asarray(made.mask)).mean(axis=0) - 192))
        assert 135 < from_centre < 180 and made.donor == donor


def test_the_command_writes_a_whole_training_folder(tmp_path):
    render_dataset(tmp_path / "data", good=9, per_defect=1)
    (tmp_path / "data/good").rename(tmp_path / "elsewhere")
    (tmp_path / "data/good").symlink_to(tmp_path / "elsewhere")
    run = flawlens("synthesize", "data", "--out", "more", "--each", 2, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    before, after = read_dataset(tmp_path / "data"), read_dataset(tmp_path / "more")
    made = [sample for sample in after.train if sample.synthetic]
    assert len(after.train) - len(made) == len(before.train) and len(made) >= 18
    assert [c.name for c in after.concepts] == ["chip", "crack", "rust", "scratch", "hole", "foreign_matter"]
    assert all(s.mask and s.concepts[s.kind] and "Synthetic" in Image.open(s.path).info["Comment"] for s in made)
    real_crack = next(s for s in after.train if s.kind == "crack" and not s.synthetic)
    assert "hole" not in real_crack.concepts and sum(s.group == real_crack.group for s in made) == 2
    assert Image.open(tmp_path / "more/contact-sheet.jpg").width > 1000

    made[0].path.unlink()
    assert len(read_dataset(tmp_path / "more").train) == len(after.train) - 1
    for out, message in (("more", "already exists"), ("data/more", "lies inside")):
        with pytest.raises(FlawlensError, match=message):
            write_folder(before, tmp_path / out, STANDARD, list, 1, 0, silent)
    with pytest.raises(DataError, match="cannot paint 'bent_pin'"):
        named_defects(before, ["Bent pin"], painted=True)


def test_synthetic_defects_name_real_ones_but_count_in_no_threshold_or_figure(
    training_folder, unseen_folder, options, visual_cache, tmp_path
):
    dataset = read_dataset(training_folder)
    good = replace(dataset, train=tuple(sample for sample in dataset.train if not sample.defective))
    made = synthesize(good, [Painted(dataset.concepts)], tmp_path / "made", tmp_path, 15, 0, silent).samples
    bundle = train(replace(good, train=(*good.train, *made)), tmp_path / "b", options, cache=visual_cache).bundle
    training = bundle.manifest.training
    assert not training.defect_photos and len(made) / 2 < sum(training.synthetic_photos.values()) < len(made)
    assert "unseen_defects" not in training.measured and bundle.manifest.calibration.good_parts == 20
    assert not any(concept.examples for concept in bundle.manifest.concepts)

    shutil.copytree(unseen_folder, tmp_path / "test")
    render_part(77, "rust")[0].save(tmp_path / "test/rust/synthetic-new.png")
    figures = evaluate(bundle.folder, read_dataset(tmp_path / "test"))[0]
    assert figures.defective == 16 and figures.concept_mean.auroc.value > 0.8


def test_training_tops_up_one_photo_of_each_defect_but_not_several(training_folder, options, visual_cache, tmp_path):
    dataset = read_dataset(training_folder)
    one_each = {sample.kind if sample.defective else sample: sample for sample in dataset.train}
    few = replace(dataset, train=tuple(one_each.values()))
    assert would_help(few, options, silent) and not would_help(dataset, options, silent)
    manifest = train_topped_up(few, tmp_path / "b", options, silent, visual_cache).bundle.manifest
    assert set(manifest.training.synthetic_photos) == {c.name for c in manifest.concepts[:-1]} == set(DEFECTS)
    assert manifest.training.defect_photos == dict.fromkeys(DEFECTS, 1)


def image_part(picture, **more):
    return {"inlineData": {"mimeType": "image/png", "data": base64.b64encode(encode(picture)).decode()}, **more}


def reply(*parts, finish="STOP"):
    return 200, {"candidates": [{"content": {"role": "model", "parts": list(parts)}, "finishReason": finish}]}


def redrawn(with_defect):
    """As the service does it: at another size, and a little brighter all over."""
    picture = PHOTO.resize((1024, 1024)).point(lambda level: level + 4)
    if with_defect:
        ImageDraw.Draw(picture).ellipse((240, 480, 300, 540), "black")
    return picture


@pytest.fixture
def edit(monkeypatch):
    def edit(*replies):
        waiting = list(replies)
        with scripted_server(lambda _path, _body: waiting.pop(0)) as server:
            monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", server.url)
            monkeypatch.setattr(gemini.RETRIES, "max_delay", 0.01)
            generator = gemini.Gemini([ConceptSpec("dent", "A hollow", "defect")], "flange", "an-image-model", "key")
            return generator.make(PHOTO, "dent", np.random.default_rng(0)), server.requests

    return edit


def test_gemini_edits_come_back_at_the_sources_size_with_only_the_defect_changed(edit):
    busy = (503, {"error": {"code": 503, "message": "busy", "status": "UNAVAILABLE"}})
    draft = image_part(Image.new("RGB", (64, 64)), thought=True)
    made, requests = edit(busy, reply({"text": "Here"}, image_part(redrawn(True)), draft))
    path, headers, body = requests[-1]
    assert path.endswith("/models/an-image-model:generateContent") and headers["x-goog-api-key"] == "key"
    sent, prompt = body["contents"][0]["parts"]
    assert Image.open(io.BytesIO(base64.urlsafe_b64decode(sent["inlineData"]["data"]))).size == PHOTO.size
    assert all(word in json.dumps(prompt) for word in ("dent", "flange", "pose"))
    assert np.allclose(made.mask.getbbox(), (90, 180, 113, 203), atol=5)
    assert np.array_equal(np.asarray(made.picture)[:, 130:], np.asarray(PHOTO)[:, 130:])


@pytest.mark.parametrize(
    ("answer", "failure", "message"),
    [
        (lambda: reply(image_part(redrawn(False))), Discarded, "changed nothing"),
        (lambda: reply(image_part(Image.effect_noise((64, 64), 90))), Discarded, "whole photo"),
        (lambda: reply(finish="NO_IMAGE"), Discarded, "NO_IMAGE"),
        (lambda: (200, {"promptFeedback": {"blockReason": "SAFETY"}}), Discarded, "SAFETY"),
        (lambda: (404, {"error": {"code": 404, "message": "retired"}}), FlawlensError, "404 .*retired"),
    ],
)
def test_useless_gemini_replies_are_named(edit, answer, failure, message):
    with pytest.raises(failure, match=message):
        edit(answer())
