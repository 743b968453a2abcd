import json
import resource

import pytest

from flawlens import BundleError
from flawlens.bundle import Bundle


@pytest.mark.parametrize("name", ["extractor.onnx", "predictor.onnx", "manifest.json", "examples/good-0.jpg"])
def test_damage_is_reported_with_the_file(models, name):
    file = models / "flange" / name
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(BundleError, match=f"{name} is damaged"):
        Bundle.open(models / "flange")
    file.unlink()
    with pytest.raises(BundleError, match=name):
        Bundle.open(models / "flange")


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 3}, "format version 3"), ({"checksums": {"../x": "0"}}, "damaged")]
)
def test_a_manifest_from_the_future_or_pointing_outside_is_refused(models, change, message):
    file = models / "flange" / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(BundleError, match=message):
        Bundle.open(models / "flange")


def test_a_bundle_is_plain_files_with_no_path_of_this_machine(bundle):
    assert {p.suffix for p in bundle.rglob("*.*")} == {".json", ".onnx", ".safetensors", ".jpg", ".txt", ".zip"}
    assert not any(path.is_symlink() for path in bundle.rglob("*"))
    assert str(bundle.parents[1]) not in (bundle / "manifest.json").read_text()


def test_replacing_a_bundle_keeps_the_users_own_files(models, good_only_bundle):
    (models / "flange" / "notes.txt").write_text("mine")
    Bundle.open(good_only_bundle).copy_to(models / "flange")
    assert Bundle.open(models / "flange").version == Bundle.open(good_only_bundle).version
    assert (models / "flange" / "notes.txt").read_text() == "mine"
    assert not list((models / "flange").glob("examples/concept*"))


def test_a_folder_of_other_things_is_never_replaced(bundle, tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    with pytest.raises(BundleError, match="not a bundle"):
        Bundle.open(bundle).copy_to(tmp_path)


def test_a_failed_write_leaves_the_old_bundle_and_nothing_else(models, bundle, good_only_bundle):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            Bundle.open(good_only_bundle).copy_to(models / "flange")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in models.iterdir()] == ["flange"]
    assert Bundle.open(models / "flange").version == Bundle.open(bundle).version
