"""Replicas on a real PostgreSQL and a real S3 server."""

import shutil

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from fastapi.testclient import TestClient

from app.server import create_app
from app.settings import Settings, load_settings
from app.storage.database import Postgres
from app.storage.tables import metadata
from benchmarks.plant import kill_a_replica
from benchmarks.serving import KEY, free_port
from flawlens import FlawlensError
from flawlens.bundle import Bundle
from tests.support import POST, bearer, flawlens

MODEL = "/v1/models/flange"


@pytest.fixture
def second(plant, start, tmp_path):
    """Another replica, with no models folder and a cache of its own."""
    start()
    settings = Settings(models=tmp_path / "none", data=tmp_path / "other cache", model_poll_seconds=3600, audit_rate=0)
    with TestClient(create_app(settings), headers=bearer(KEY)) as api:
        yield api


def test_the_migrations_make_the_schema_and_the_log_only_grows(plant, api, good_photo):
    with Postgres(plant["FLAWLENS_DATABASE_URL"]).read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
    part = api.post(POST, content=good_photo).json()["id"]
    api.post(f"/v1/inspections/{part}/review", json={"verdict": "pass"})
    for statement in ("DELETE FROM log", "UPDATE model_changes SET actor = 'x'"):
        with pytest.raises(psycopg.IntegrityError), psycopg.connect(plant["FLAWLENS_DATABASE_URL"]) as connection:
            connection.execute(statement)
    assert api.get("/v1/inspections/a%00b").status_code == 422


def test_replicas_agree_at_once(second, start, models, good_only_bundle, good_photo, cracked_photo):
    first = start()
    key = first.post("/v1/keys", json={"name": "line-2", "role": "line"}).json()["key"]
    retry = {"Idempotency-Key": "A-1", **bearer(key)}
    record = second.post(POST, content=cracked_photo, headers=retry).json()
    assert first.post(POST, content=cracked_photo, headers=retry).json() == record
    assert first.get(f"/v1/inspections/{record['id']}/image").content == cracked_photo
    assert [item["id"] for item in first.get("/v1/queue").json()["items"]] == [record["id"]]
    first.post(f"/v1/inspections/{record['id']}/review", json={"verdict": "reject"})
    assert second.get("/v1/queue").json()["waiting"] == 0
    first.delete("/v1/keys/line-2")
    assert second.get("/v1/models", headers=bearer(key)).status_code == 401

    first.put(f"{MODEL}/thresholds", json={"review": 0.0, "reject": 0.99})
    assert second.post(POST, content=good_photo).json()["verdict"] == "review"
    Bundle.open(good_only_bundle).copy_to(models / "flange")
    new = first.post(f"{MODEL}/reload").json()["version"]
    assert second.post(POST, content=good_photo).json()["model"]["version"] == new != record["model"]["version"]
    second.post(f"{MODEL}/rollback")
    assert first.post(POST, content=good_photo).json()["thresholds"] == {"review": 0.0, "reject": 0.99}


def test_a_replica_with_an_old_folder_does_not_take_the_others_back(plant, start, models, bundle, good_only_bundle):
    start()
    Bundle.open(good_only_bundle).copy_to(models / "flange")
    start()
    Bundle.open(bundle).copy_to(models / "flange")
    api = start()
    assert api.get(MODEL).json()["version"] == Bundle.open(good_only_bundle).version
    assert api.post(f"{MODEL}/reload").json()["version"] == Bundle.open(bundle).version


def test_failing_storage_is_never_acknowledged_and_the_service_recovers(plant, start, good_photo, monkeypatch):
    api = start(database_timeout_seconds=0.3)
    with psycopg.connect(plant["FLAWLENS_DATABASE_URL"]) as other:
        other.execute("LOCK TABLE inspections")
        assert api.post(POST, content=good_photo).status_code == 503
        theirs = "pid != pg_backend_pid() AND datname = current_database()"
        other.execute(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {theirs}")
    statuses = [api.post(POST, content=good_photo).status_code for _ in range(3)]
    assert statuses[-1] == 200 and set(statuses) <= {200, 503}

    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    api = start(database_timeout_seconds=0.3)
    assert api.post(POST, content=good_photo).status_code == api.get("/readyz").status_code == 503
    assert len(api.get("/v1/inspections").json()["items"]) == statuses.count(200)


def everything(api):
    parts = [item["id"] for item in api.get("/v1/inspections").json()["items"]]
    paths = [f"/v1/inspections/{part}{rest}" for part in parts for rest in ("/explanation", "/image", "/heatmap.png")]
    paths += [MODEL, "/v1/keys", "/v1/queue", "/v1/exports/log.csv", "/v1/inspections?concept=crack"]
    return {path: api.get(path).raise_for_status().content for path in paths}


def test_an_installation_moves_across_whole_and_backs_up_again(
    backends, start, models, good_photo, cracked_photo, tmp_path, monkeypatch
):
    api = start()
    for photo in (good_photo, cracked_photo, cracked_photo):
        part = api.post(POST, content=photo, params={"lot": "größe", "captured_at": "2027-01-01T10:00+02:00"}).json()
    api.post(f"/v1/inspections/{part['id']}/interventions", json={"concepts": {"crack": True}})
    api.put(f"{MODEL}/thresholds", json={"review": 0.3, "reject": 0.9})
    expected = everything(api)
    shutil.rmtree(models / "flange")
    with monkeypatch.context() as patch:
        for name, value in backends.new_installation().items():
            patch.setenv(name, value)
        assert "first run: flawlens move" in flawlens("serve", "--port", 0, cwd=tmp_path).stderr
        assert "Stop the server" in flawlens("move", "data", cwd=tmp_path).stderr
        start(data=tmp_path / "unused", database_url=None, store_url=None)
        assert "3 parts, 3 photos, 1 log entries" in flawlens("move", "data", cwd=tmp_path).stdout
        assert "is in use" in flawlens("move", "data", cwd=tmp_path).stderr
        api = start(data=tmp_path / "cache")
        assert everything(api) == expected
        newest = api.post(POST, content=good_photo).json()["id"]
        assert api.get("/v1/inspections").json()["items"][0]["id"] == newest
        expected = everything(api)
        assert flawlens("backup", "--out", "copy", "--data", "empty cache", cwd=tmp_path).returncode == 0
    assert everything(start(data=tmp_path / "copy")) == expected


def test_killing_a_replica_under_load_loses_nothing_and_records_nothing_twice(backends, bundle, good_photo, tmp_path):
    figures = kill_a_replica(bundle, good_photo, tmp_path, backends.new_installation(), seconds=3)
    assert 0 < figures["before_the_kill"] < figures["inspections"]
    assert [figures[name] for name in ("lost", "recorded_twice", "events_missing", "events_out_of_order")] == [0] * 4


def test_half_a_plant_is_refused_and_no_message_shows_the_password():
    with pytest.raises(FlawlensError, match="go together"):
        load_settings(database_url="postgresql://u:hidden@127.0.0.1/x")
    with pytest.raises(FlawlensError, match="cannot be opened") as refusal:
        Postgres(f"postgresql://u:hidden@127.0.0.1:{free_port()}/x")
    assert "hidden" not in str(refusal.value)
    for password in ("a@hidden", "a@b:hidden"):
        with pytest.raises(FlawlensError, match=r"^FLAWLENS_DATABASE_URL cannot be read"):
            Postgres(f"postgresql://u:{password}@127.0.0.1/x")


def test_a_replaced_admin_key_does_not_come_back_with_a_replica_that_lags(plant, start):
    start()
    start(admin_key="the new key")
    api = start()
    assert [api.get("/v1/models", headers=bearer(key)).status_code for key in (KEY, "the new key")] == [401, 200]
