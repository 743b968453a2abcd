import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from app.storage.database import Sqlite
from app.storage.tables import metadata
from flawlens import FlawlensError
from tests.support import POST, eventually, flawlens


def test_the_migrations_make_the_schema_with_durable_settings(tmp_path):
    with Sqlite(tmp_path).read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
        pragmas = [
            connection.exec_driver_sql(f"PRAGMA {p}").scalar() for p in ("journal_mode", "synchronous", "foreign_keys")
        ]
    assert pragmas == ["wal", 2, 1]


def test_a_newer_or_damaged_database_is_refused(tmp_path):
    database = Sqlite(tmp_path)
    with database.write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    database.close()
    with pytest.raises(FlawlensError, match="newer"):
        Sqlite(tmp_path)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/flawlens.db").write_text("not a database" * 100)
    with pytest.raises(FlawlensError, match="cannot be opened"):
        Sqlite(tmp_path / "other")


def test_a_locked_database_gives_an_error_and_the_service_recovers(start, good_photo, tmp_path):
    api = start(database_timeout_seconds=0.1)
    locker = sqlite3.connect(tmp_path / "data/flawlens.db")
    locker.execute("BEGIN IMMEDIATE")
    assert [r.status_code for r in (api.post(POST, content=good_photo), api.get("/readyz"), api.get("/healthz"))] == [
        503,
        503,
        200,
    ]
    locker.close()
    assert api.post(POST, content=good_photo).status_code == 200
    assert len(api.get("/v1/inspections").json()["items"]) == len(list(tmp_path.glob("data/images/**/*.jpg"))) == 1


@pytest.mark.usefixtures("either_storage")
@pytest.mark.parametrize("rule", [{"retention_days": 1e-9}, {"retention_gb": 1e-9}])
def test_retention_removes_only_photos_of_unreviewed_passes(start, good_photo, cracked_photo, tmp_path, rule):
    api = start(audit_rate=1)
    audit = api.post(POST, content=good_photo).json()["id"]
    api = start()
    plain, reviewed, rejected = (
        api.post(POST, content=p).json()["id"] for p in (good_photo, good_photo, cracked_photo)
    )
    api.post(f"/v1/inspections/{reviewed}/review", json={"verdict": "pass"})
    api = start(retention_days=1, retention_gb=1)
    api.app.state.services.retention.sweep()
    assert api.get(f"/v1/inspections/{plain}").json()["has_image"]

    name = api.app.state.services.reviews.photo_name(plain)
    api = start(**rule)
    stores = api.app.state.services.stores

    def is_gone():
        with suppress(FileNotFoundError):
            return not stores.photos.get(name)
        return True

    eventually(is_gone)
    statuses = [api.get(f"/v1/inspections/{part}/image").status_code for part in (plain, reviewed, rejected, audit)]
    assert statuses == [404, 200, 200, 200]
    assert api.get(f"/v1/inspections/{plain}").json()["verdict"] == "pass"
    with stores.database.read() as connection:
        assert connection.exec_driver_sql("SELECT images, first_inspection FROM removals").all() == [(1, plain)]


def test_low_disk_space_is_announced(api, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(100e9, 90e9, 10e9))
    assert "flawlens_disk_low 1.0" in api.get("/metrics").text
    assert "Only 10.0 GB" in api.post("/sign-in", data={"key": api.headers["Authorization"][7:]}).text


def test_a_backup_taken_under_load_serves_whole(start, models, cracked_photo, tmp_path):
    api = start()
    first = api.post(POST, content=cracked_photo).json()
    with ThreadPoolExecutor(1) as pool:
        backup = pool.submit(flawlens, "backup", "--out", "copy", cwd=tmp_path)
        while not backup.done():
            api.post(POST, content=cracked_photo)
    assert backup.result().returncode == 0, backup.result().stderr
    shutil.rmtree(models / "flange")
    api = start(data=tmp_path / "copy")
    assert api.get(f"/v1/inspections/{first['id']}").json() == first
    items = api.get("/v1/inspections?limit=500").json()["items"]
    assert len(items) > 1
    assert all(api.get(f"/v1/inspections/{item['id']}/image").content == cracked_photo for item in items)
