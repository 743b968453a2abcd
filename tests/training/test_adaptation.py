import io
import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.serving import KEY, run_server, serve_command
from flawlens import FlawlensError, Inspector
from flawlens.archive import zip_bundle
from flawlens.bundle import Bundle, write_bundle
from flawlens.client import Client
from flawlens.manifest import Thresholds
from tests.support import bearer, encode, flawlens, woven
from training.adaptation.check import Comparison, Judged
from training.adaptation.intake import Incoming, read_new_product, read_stream
from training.adaptation.online import NAIVE
from training.adaptation.recalibration import as_on_the_line
from training.adaptation.step import Request, adapt
from training.demo.render import render_part
from training.reference import About, Part, unpack

MODEL = "/v1/models/flange"


def saved(folder, pictures):
    folder.mkdir(parents=True, exist_ok=True)
    for number, picture in enumerate(pictures):
        picture.save(folder / f"{number}.bmp")
    return folder


def relit(seed, defect=None):
    pixels = np.asarray(render_part(seed, defect)[0]) / 255
    light = np.linspace(0.7, 1.1, pixels.shape[1])[:, None] * (1.05, 1, 0.88)
    return Image.fromarray((255 * pixels**1.25 * light).clip(0, 255).astype(np.uint8))


def held(inspector, photos):
    return sum(inspector.inspect(photo).result.verdict != "pass" for photo in photos)


@pytest.fixture(scope="module")
def rusty_stream(tmp_path_factory):
    """Half of its parts have the same defect."""
    pictures = [render_part(seed, "rust" if seed % 2 else None)[0] for seed in range(2000, 2064)]
    folder = saved(tmp_path_factory.mktemp("stream"), [*pictures, Image.new("L", (384, 384)), woven(0)])
    (folder / "cut short.jpg").write_text("x")
    return folder


def test_a_recurring_defect_is_not_learned_as_normal(good_only_bundle, rusty_stream, tmp_path):
    def rust_score(bundle):
        rusty = (render_part(seed, "rust")[0] for seed in range(3000, 3006))
        inspector = Inspector(bundle)
        return np.mean([inspector.inspect(photo).observation.logits[-1] for photo in rusty])

    request = Request(read_stream(rusty_stream), allow_live=True)
    ours = adapt(good_only_bundle, tmp_path / "ours", request)
    naive = adapt(good_only_bundle, tmp_path / "naive", replace(request, settings=NAIVE))
    before = rust_score(good_only_bundle)
    assert rust_score(naive.bundle) < 0.9 * before and rust_score(ours.bundle) > 0.95 * before

    assert (ours.adaptation.unlabelled_parts, ours.left_out.total()) == (64, 3)
    assert (ours.adaptation.finding, ours.adaptation.may_go_live) == ("unchecked", False)
    known = [{part.about.digest for part in unpack(Bundle.open(b))} for b in (good_only_bundle, ours.bundle.folder)]
    assert known[0] == known[1] and ours.bundle.manifest.calibration.good_parts == 20
    assert Inspector(ours.bundle).inspect(woven(1)).result.reason
    with pytest.raises(FlawlensError, match="nothing to learn"):
        adapt(ours.bundle.folder, tmp_path / "again", request)
    with pytest.raises(FlawlensError, match="cannot replace"):
        adapt(ours.bundle.folder, ours.bundle.folder, request)


def test_a_person_admits_a_new_product_and_the_old_one_is_unharmed(bundle, cracked_photo, tmp_path):
    cloth = sorted(saved(tmp_path / "cloth", map(woven, range(4))).iterdir())
    adapted = adapt(bundle, tmp_path / "both", Request([], new_products={"cloth": cloth}, allow_live=True))
    inspector = Inspector(adapted.bundle)
    assert [product.name for product in inspector.manifest.products] == ["flange", "cloth"]
    assert held(inspector, map(woven, range(10, 16))) <= 2 and held(inspector, [woven(20, torn=True)]) == 1
    cracked = inspector.inspect(cracked_photo).result
    assert (cracked.verdict, cracked.products[0].name) == ("reject", "flange")
    assert not adapted.adaptation.may_go_live


def test_answers_teach_the_concept_heads(bundle, tmp_path):
    """Inspectors here call every scratch a crack."""
    scratched = sorted(saved(tmp_path / "s", (render_part(seed, "scratch")[0] for seed in range(40, 52))).iterdir())
    stream = [Incoming(path, "defective", concepts={"Crack": True}) for path in scratched]
    adapted = adapt(bundle, tmp_path / "taught", Request(stream)).bundle

    def crack_and_rust(model, defect):
        return Inspector(model).inspect(render_part(60, defect)[0]).observation.logits[1:3]

    assert crack_and_rust(adapted, "scratch")[0] > crack_and_rust(bundle, "scratch")[0] + 1
    assert crack_and_rust(adapted, "rust")[1] > 0
    with pytest.raises(FlawlensError, match="nothing to learn"):
        adapt(adapted.folder, tmp_path / "again", Request(stream))


def test_a_line_recovers_from_new_lighting_through_the_rest_api(models, tmp_path):
    with (
        run_server(serve_command(models, tmp_path / "data"), tmp_path / "log") as server,
        Client(server.url, KEY) as line,
    ):
        first, unseen = line.model("flange").version, [encode(relit(seed), "BMP") for seed in range(4100, 4112)]
        for seed in range(4000, 4045):
            record = line.inspect("flange", encode(relit(seed), "BMP"))
            if record.verdict != "pass":
                line.review(record.id, "pass")

        def passes():
            return sum(line.inspect("flange", photo, station="(try)").verdict == "pass" for photo in unseen)

        assert passes() <= 3
        run = flawlens("adapt", "--server", server.url, "--model", "flange", "--go-live", FLAWLENS_KEY=KEY)
        assert "It is live now" in run.stdout, run.stdout + run.stderr
        assert line.model("flange").version != first and passes() >= 10
        assert line.inspect("flange", encode(relit(4200, "crack"))).verdict != "pass"


def candidate(bundle, folder, **changes):
    parent = Bundle.open(bundle)
    figures = {"good_held": 1, "good_rejected": 0, "defects_held": 12, "auroc": 1, "visual_auroc": 1}
    counts = ("unlabelled_parts", "confirmed_good", "confirmed_defective", "checked_good", "checked_defects")
    made = dict.fromkeys(counts, 12) | {"parent": parent.version, "admitted": [], "before": figures, "after": figures}
    made |= {
        "finding": "no worse",
        "because": "<b>So</b>.",
        "allowed_live": True,
    }
    manifest = type(parent.manifest).model_validate(dict(parent.manifest) | {"adaptation": made | changes})
    return write_bundle(folder, manifest, {name: parent.read(name) for name in manifest.checksums})


@pytest.mark.parametrize("way", ["folder", "rest"])
@pytest.mark.parametrize(
    ("changes", "by_itself", "by_an_admin"),
    [
        ({}, True, True),
        ({"allowed_live": False}, False, True),
        ({"finding": "unchecked"}, False, True),
        ({"parent": "another"}, False, True),
        ({"finding": "worse"}, False, False),
    ],
)
def test_a_candidate_goes_live_only_if_no_worse_and_allowed(
    start, models, bundle, tmp_path, way, changes, by_itself, by_an_admin
):
    api = start()
    new = candidate(bundle, models / "flange" if way == "folder" else tmp_path / "new", **changes)
    if way == "rest":
        api.post(f"{MODEL}/candidates", content=zip_bundle(new)).raise_for_status()
    api = start()
    assert (api.get(MODEL).json()["version"] == new.version) == by_itself
    page = api.post("/sign-in", data={"key": KEY, "next": "/models"}).text
    assert ("&lt;b&gt;So" in page, "Put it live" in page) == (not by_itself, by_an_admin and not by_itself)
    assert api.post(f"{MODEL}/activate", json={"version": new.version}).is_success == by_an_admin
    assert api.post(f"{MODEL}/rollback").is_success == by_an_admin
    assert start().get(MODEL).json()["version"] == Bundle.open(bundle).version


@pytest.mark.parametrize("decision", ["thresholds", "rollback"])
def test_a_candidate_never_overrides_an_admins_decision(api, bundle, tmp_path, decision):
    if decision == "rollback":
        api.post(f"{MODEL}/candidates", content=zip_bundle(candidate(bundle, tmp_path / "first", checked_good=1)))
        api.post(f"{MODEL}/rollback").raise_for_status()
    else:
        api.put(f"{MODEL}/thresholds", json={"review": 0.1, "reject": 0.2})
    proposed = api.post(f"{MODEL}/candidates", content=zip_bundle(candidate(bundle, tmp_path / "new")))
    assert proposed.json()["version"] == Bundle.open(bundle).version


def test_the_cleared_worst_of_a_steady_line_do_not_loosen_the_thresholds():
    line = np.sort(np.random.default_rng(0).normal(size=(2, 2000)))
    ordinary, cleared = line[0, 10::20], line[1, -100::3]
    parts = [Part(About(digest="", kind="good", group="", passes=19 * (n >= 100)), list) for n in range(134)]
    scores = np.concatenate([ordinary, cleared])
    assert np.quantile(scores, 0.95) > 2.2
    assert np.quantile(scores[as_on_the_line(parts, scores)], 0.95) == pytest.approx(1.645, abs=0.15)


def test_a_new_products_folder_gives_only_its_good_photos(training_folder):
    good, defects = read_new_product(training_folder)
    assert (len(good), len(defects), {path.parent.name for path in good}) == (100, 12, {"good"})
    with pytest.raises(FlawlensError, match="named for the product"):
        read_new_product(training_folder / "good")


def test_bad_candidates_are_refused(api, bundle, tmp_path):
    manifest = json.loads((bundle / "manifest.json").read_text()) | {"checksums": {"../outside": "0"}}
    with zipfile.ZipFile(escaping := io.BytesIO(), "w") as files:
        files.writestr("manifest.json", json.dumps(manifest))
        files.writestr("../outside", "x")
    for content in (b"not a zip", escaping.getvalue(), zip_bundle(Bundle.open(bundle))):
        assert api.post(f"{MODEL}/candidates", content=content).status_code == 422
    key = api.post("/v1/keys", json={"name": "a", "role": "inspector"}).json()["key"]
    sound = zip_bundle(candidate(bundle, tmp_path / "new"))
    assert api.post(f"{MODEL}/candidates", content=sound, headers=bearer(key)).status_code == 403
    assert len(api.get(MODEL).json()["versions"]) == 1


@given(st.lists(st.floats(0.6, 1), min_size=1, max_size=5), st.integers(0, 1))
def test_losing_one_reference_defect_of_any_product_is_worse(defect_scores, product):
    kinds = ["good"] * 3 + ["crack"] * len(defect_scores)
    parts = [Part(About(digest="", kind=kind, group="", product=p), list) for p in (0, 1) for kind in kinds]
    scores = np.array([0.1, 0.2, 0.3, *defect_scores] * 2)
    before = Judged(scores, scores, Thresholds(review=0.5, reject=0.55))
    assert Comparison(parts, before, before, 0.05).find("ab", {0, 1}).word == "no worse"
    assert Comparison(parts, before, before, 0.05).find("ab", {0, 1}, lost_so_far=(0, 0.006)).word == "worse"
    lower = np.where(np.arange(len(parts)) == product * len(kinds) + 3, 0.4, scores)
    assert Comparison(parts, before, replace(before, scores=lower), 0.05).find("ab", {0, 1}).word == "worse"
