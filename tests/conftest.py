"""Real bundles, trained once on rendered parts, and servers around them."""

import shutil
from contextlib import ExitStack
from dataclasses import replace

import pytest
from fastapi.testclient import TestClient
from hypothesis import HealthCheck, settings

from app.server import create_app
from app.settings import Settings
from benchmarks.backends import backends as run_backends
from benchmarks.serving import KEY
from flawlens import Inspector
from tests.support import bearer, part_file
from training.data.folders import read_dataset
from training.demo.render import render_dataset
from training.options import TrainOptions
from training.pipeline import VisualCache, train

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def options():
    return TrainOptions(size=256)


@pytest.fixture(scope="session")
def visual_cache():
    return VisualCache()


@pytest.fixture(scope="session")
def training_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    render_dataset(folder, good=100, per_defect=3)
    return folder


@pytest.fixture(scope="session")
def unseen_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unseen")
    render_dataset(folder, good=24, per_defect=4, first_seed=5000)
    return folder


@pytest.fixture(scope="session")
def bundle(tmp_path_factory, training_folder, options, visual_cache):
    folder = tmp_path_factory.mktemp("bundles") / "flange"
    train(read_dataset(training_folder), folder, options, cache=visual_cache)
    return folder


@pytest.fixture(scope="session")
def good_only_bundle(tmp_path_factory, training_folder, options, visual_cache):
    dataset = read_dataset(training_folder)
    folder = tmp_path_factory.mktemp("bundles") / "flange"
    train(replace(dataset, train=[s for s in dataset.train if not s.defective]), folder, options, cache=visual_cache)
    return folder


@pytest.fixture(scope="session")
def inspector(bundle):
    return Inspector(bundle)


@pytest.fixture(scope="session")
def good_photo(inspector):
    return min((part_file(seed) for seed in range(900, 905)), key=lambda photo: inspector.inspect(photo).result.score)


@pytest.fixture(scope="session")
def cracked_photo():
    return part_file(910, "crack")


@pytest.fixture
def models(tmp_path, bundle):
    shutil.copytree(bundle, tmp_path / "models" / "flange")
    return tmp_path / "models"


@pytest.fixture(scope="session")
def backends():
    with run_backends() as running:
        yield running


@pytest.fixture
def plant(backends, monkeypatch):
    """Whatever starts after this keeps its data in a new PostgreSQL database and S3 prefix."""
    environment = backends.new_installation()
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return environment


@pytest.fixture(params=["sqlite", "postgresql"])
def either_storage(request):
    if request.param == "postgresql":
        request.getfixturevalue("plant")


@pytest.fixture
def start(tmp_path, models):
    """Each call stops the running app and starts another on the same folders."""
    with ExitStack() as running:

        def start(**changes):
            running.close()
            chosen = {"models": models, "data": tmp_path / "data", "admin_key": KEY, "audit_rate": 0} | changes
            return running.enter_context(TestClient(create_app(Settings(**chosen)), headers=bearer(KEY)))

        yield start


@pytest.fixture
def api(start):
    return start()
