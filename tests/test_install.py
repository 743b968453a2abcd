"""The installed package, outside the checkout. No Docker engine is needed: the image's steps are repeated here."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import httpx2
import pytest
import yaml

from app.settings import load_settings
from benchmarks.serving import run_server

ROOT = Path(__file__).parents[1]
DOCKERFILE = (ROOT / "Dockerfile").read_text()


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_demo(server, log):
    assert "rendered" in log.read_text()
    link = re.findall(r"Sign in: (\S+)", log.read_text())[-1]
    with httpx2.Client(base_url=server.url, follow_redirects=True) as browser:
        assert "Queue" in browser.get(link).text
        for path in ("/try", "/history", "/overview", "/models", "/docs", "/static/review.js"):
            assert browser.get(path, follow_redirects=False).status_code == 200
        assert browser.get("/v1/queue").json()["waiting"] > 10


@pytest.fixture(scope="module")
def demo_models(tmp_path_factory):
    """Made by a git install, in a folder whose own modules have our packages' names."""
    folder = tmp_path_factory.mktemp("elsewhere")
    for name in ("app.py", "training.py"):
        (folder / name).write_text("raise SystemExit('the wrong module was imported')")
    run(sys.executable, "-m", "venv", folder / "env")
    run(folder / "env/bin/pip", "install", "--no-deps", f"git+{ROOT.as_uri()}")
    # The training extra is borrowed from this environment, which spares several gigabytes.
    (next(folder.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(folder / "env/bin/python", "-Ic", "import app; print(app.__file__)").startswith(str(folder / "env"))
    with run_server([folder / "env/bin/flawlens", "demo"], folder / "log", patience=400) as server:
        check_demo(server, folder / "log")
    return folder / "flawlens-demo/models"


@pytest.fixture(scope="module")
def compose():
    program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    return yaml.safe_load(run(*program, "-f", ROOT / "docker-compose.yml", "config"))["services"]


def test_the_compose_file_is_valid_and_names_real_stages(compose):
    assert {service["build"]["target"] for service in compose.values()} <= set(re.findall(r" AS (\w+)", DOCKERFILE))
    assert compose["server"]["depends_on"]["trainer"]["condition"] == "service_completed_successfully"
    assert "127.0.0.1" in str(compose["server"]["ports"])


def test_the_plants_compose_file_is_valid_and_its_replicas_can_start(monkeypatch):
    program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    secrets = os.environ | {"STORAGE_PASSWORD": "p", "FLAWLENS_ADMIN_KEY": "k"}
    services = yaml.safe_load(run(*program, "-f", ROOT / "deploy/docker-compose.yml", "config", env=secrets))[
        "services"
    ]
    assert [name for name, service in services.items() if "ports" in service] == ["nginx"]
    for name, value in services["replica"]["environment"].items():
        monkeypatch.setenv(name, value)
    assert load_settings().store_url == "s3://flawlens"


def test_the_server_image_steps_serve_the_demo_without_torch(demo_models, compose, tmp_path):
    def moved(text):
        places = {
            "/opt/flawlens": tmp_path / "env",
            "/source": tmp_path / "source",
            "/models": demo_models,
            "/data": tmp_path / "data",
        }
        return re.sub("|".join(places), lambda found: str(places[found[0]]), text)

    (tmp_path / "source").mkdir()
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / "source" / name)
    install = re.search(r"RUN python (-m venv.*)", DOCKERFILE)[1]
    run("bash", "-ec", f"{shlex.quote(sys.executable)} {moved(install)}")
    shutil.rmtree(tmp_path / "source")
    assert "torch" not in run(tmp_path / "env/bin/pip", "list")
    programs = {"PATH": f"{tmp_path / 'env/bin'}:/usr/bin:/bin"}

    trainer, health, serve = (list(map(moved, json.loads(c))) for c in re.findall(r"CMD (\[.*\])", DOCKERFILE))
    before = {path: path.stat().st_mtime_ns for path in demo_models.rglob("*")}
    run(*trainer, env=programs, cwd=tmp_path)
    with run_server(list(map(moved, compose["server"]["command"])), tmp_path / "log", programs) as server:
        check_demo(server, tmp_path / "log")
        run(*health, env=programs | {"FLAWLENS_PORT": str(server.port)})
    folders = {name: moved(value) for name, value in re.findall(r"(FLAWLENS_(?:MODELS|DATA))=(\S+)", DOCKERFILE)}
    with run_server(serve, tmp_path / "log", programs | folders) as server:
        photo = next(demo_models.glob(".rendered-line/*.jpg")).read_bytes()
        assert server.http().post("/v1/models/rendered-flange/inspections", content=photo).status_code == 200
    assert before == {path: path.stat().st_mtime_ns for path in demo_models.rglob("*")}

    refused = subprocess.run(
        ["flawlens", "demo", "--no-serve"], env=os.environ | programs, cwd=tmp_path, capture_output=True
    )
    assert b"needs the training extra" in refused.stderr
