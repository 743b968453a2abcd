"""What earlier releases stored keeps opening. Never change an archive here; add one with make.py."""

import json
import sqlite3
import tarfile
from pathlib import Path

import pytest

from flawlens import FlawlensError, Inspector
from flawlens.bundle import Bundle
from tests.formats.make import KEY
from tests.support import bearer
from training.adaptation.intake import read_known, read_stream
from training.adaptation.step import Request, adapt
from training.demo.render import render_dataset

HERE = Path(__file__).parent


def unpack(archive, folder):
    with tarfile.open(archive) as packed:
        packed.extractall(folder, filter="data")
    return json.loads((folder / "expected.json").read_text())


def assert_holds(found, expected):
    """Later releases may add fields."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert_holds(found[name], value)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_holds(*pair)
    else:
        assert found == (pytest.approx(expected) if isinstance(expected, float) else expected)


@pytest.mark.parametrize("name", ["bundle-1-schema-0001", "bundle-2-schema-0002"])
def test_a_stored_installation_opens_whole_and_judges_as_it_did(name, start, tmp_path):
    expected = unpack(HERE / f"{name}.tar.xz", tmp_path)
    api = start(models=tmp_path / "none", admin_key=None)
    api.headers.update(bearer(KEY))
    for path, answer in expected.items():
        assert_holds(api.get(path).json(), answer)
        if "original_score" in answer:
            photo = api.get(f"{path}/image").content
            again = api.post(f"/v1/models/{answer['model']['name']}/inspections", content=photo).json()
            assert again["score"] == pytest.approx(answer["original_score"], abs=0.01)
            assert api.get(f"{path}/heatmap.png").status_code == 200


def test_the_first_format_keeps_a_way_back_and_adapts_with_a_reference_folder(start, tmp_path):
    unpack(HERE / "bundle-1-schema-0001.tar.xz", tmp_path)
    start(models=tmp_path / "none")
    kept = sqlite3.connect(tmp_path / "data/flawlens.db.schema-0001")
    assert kept.execute("SELECT version_num, (SELECT count(*) FROM inspections) FROM alembic_version").fetchall() == [
        ("0001", 2)
    ]

    (old,) = (tmp_path / "data/bundles").iterdir()
    render_dataset(tmp_path / "known", good=12, per_defect=0, first_seed=300)
    render_dataset(tmp_path / "line", good=8, per_defect=0, first_seed=400)
    stream = read_stream(tmp_path / "line/good")
    with pytest.raises(FlawlensError, match="--reference"):
        adapt(old, tmp_path / "new", Request(stream))
    adapted = adapt(old, tmp_path / "new", Request(stream, read_known(tmp_path / "known")))
    assert adapted.adaptation.parent == Bundle.open(old).version
    assert Inspector(adapted.bundle).inspect(stream[0].path).result.reason is None
