import csv
import io
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.support import POST, bearer, encode, flawlens, part_file
from training.data.folders import read_dataset

NAMES = ["chip", "crack", "rust", "scratch", "other"]
BLACK = encode(Image.new("L", (384, 384)))


def post(api, photo, **details):
    response = api.post(POST, content=photo, params=details)
    assert response.status_code == 200, response.text
    return f"/v1/inspections/{response.json()['id']}"


def answer(api, part, revision=None, headers=None, **concepts):
    return api.post(f"{part}/interventions", json={"concepts": concepts, "revision": revision}, headers=headers)


@pytest.mark.usefixtures("either_storage")
def test_an_override_changes_the_verdict_and_survives_a_restart(start, good_photo):
    api = start()
    part = post(api, good_photo)
    before, after = api.get(part).json(), answer(api, part, crack=True).json()
    assert (before["verdict"], after["verdict"], after["original_verdict"]) == ("pass", "reject", "pass")
    assert after["score"] > after["thresholds"]["reject"]

    api = start()
    assert api.get(part).json() == after
    assert api.get(f"{part}/image").content == good_photo
    assert Image.open(io.BytesIO(api.get(f"{part}/heatmap.png").content)).size == (384, 384)
    (entry,) = api.get(f"{part}/interventions").json()
    assert (entry["actor"], entry["concepts"], entry["model_version"]) == (
        "admin",
        {"crack": True},
        after["model"]["version"],
    )
    assert answer(api, part, crack=None).json() == before | {"revision": 2}


@settings(max_examples=20)
@given(steps=st.lists(st.dictionaries(st.sampled_from(NAMES), st.none() | st.booleans(), min_size=1), max_size=6))
def test_the_log_only_grows_and_replays_to_the_result(api, inspector, cracked_photo, steps):
    part, replayed, log = post(api, cracked_photo), inspector.inspect(cracked_photo), []
    for step in steps:
        before, replayed = replayed.result.score, replayed.intervene(step)
        assert answer(api, part, **step).json()["score"] == replayed.result.score
        *earlier, newest = api.get(f"{part}/interventions").json()
        assert earlier == log
        assert (newest["concepts"], newest["score_before"], newest["score_after"]) == (
            step,
            before,
            replayed.result.score,
        )
        log.append(newest)


def test_the_database_itself_refuses_to_rewrite_the_log(api, good_photo, tmp_path):
    answer(api, post(api, good_photo), crack=True)
    for statement in ("DELETE FROM log", "UPDATE log SET actor = 'x'"):
        with pytest.raises(sqlite3.IntegrityError), sqlite3.connect(tmp_path / "data/flawlens.db") as database:
            database.execute(statement)


@pytest.mark.usefixtures("either_storage")
def test_simultaneous_answers_are_all_kept(api, cracked_photo):
    part = post(api, cracked_photo)
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda name: answer(api, part, **{name: False}), NAMES))
    assert (api.get(part).json()["verdict"], api.get(part).json()["revision"]) == ("pass", 5)


def test_changing_another_persons_work_needs_the_current_revision(api, cracked_photo):
    other = bearer(api.post("/v1/keys", json={"name": "night-shift", "role": "inspector"}).json()["key"])
    part = post(api, cracked_photo)
    answer(api, part, crack=True)
    assert answer(api, part, headers=other, rust=False, crack=True).status_code == 200
    for revision, change in ((None, False), (None, None), (1, False)):
        assert answer(api, part, revision, other, crack=change).status_code == 409
    assert answer(api, part, 2, other, crack=False).status_code == 200
    api.post(f"{part}/review", json={"verdict": "reject"})
    assert api.post(f"{part}/review", json={"verdict": "pass"}, headers=other).status_code == 409
    assert api.post(f"{part}/reopen", json={}, headers=other).status_code == 409


@pytest.mark.usefixtures("either_storage")
def test_a_review_closes_the_part_and_can_be_reopened(api, cracked_photo):
    part = post(api, cracked_photo)
    closed = api.post(f"{part}/review", json={"verdict": "pass", "note": "only a hair"}).json()
    assert (closed["verdict"], closed["original_verdict"], closed["regions"]) == ("pass", "reject", [])
    assert api.get("/v1/queue").json() == {"items": [], "waiting": 0}
    assert answer(api, part, crack=True).status_code == 409
    assert api.post(f"{part}/reopen", json={}).json()["verdict"] == "reject"
    assert api.get("/v1/queue").json()["waiting"] == 1
    assert [(e["action"], e["note"]) for e in api.get(f"{part}/interventions").json()] == [
        ("review", "only a hair"),
        ("reopen", None),
    ]


def test_a_review_cannot_pass_a_useless_frame_or_a_confirmed_defect(api, good_photo):
    black, confirmed = post(api, BLACK), post(api, good_photo)
    answer(api, confirmed, rust=True)
    for part, cause in ((black, "black"), (confirmed, "rust")):
        refused = api.post(f"{part}/review", json={"verdict": "pass"})
        assert refused.status_code == 409 and cause in refused.json()["error"]["message"]


def test_a_retry_is_recorded_once_even_when_it_overtakes(api, good_photo, cracked_photo, tmp_path):
    headers = {"Idempotency-Key": "part-7"}
    with ThreadPoolExecutor(4) as pool:
        ids = set(pool.map(lambda _: api.post(POST, content=good_photo, headers=headers).json()["id"], range(8)))
    assert (
        len(ids)
        == len(api.get("/v1/inspections").json()["items"])
        == len(list(tmp_path.glob("data/images/**/*.jpg")))
        == 1
    )
    assert api.post(POST, content=cracked_photo, headers=headers).status_code == 409


def test_a_batch_keeps_its_order_and_a_bad_photo_fails_alone(api, good_photo, cracked_photo):
    request = {
        "files": [("image", ("p.jpg", photo)) for photo in (good_photo, b"junk", cracked_photo)],
        "data": {"part": ["A", "B", "C"], "lot": "7"},
        "headers": {"Idempotency-Key": "tray-1"},
    }
    first, broken, last = items = api.post("/v1/models/flange/batches", **request).json()
    assert [(i["inspection"]["part"], i["inspection"]["lot"], i["inspection"]["verdict"]) for i in (first, last)] == [
        ("A", "7", "pass"),
        ("C", "7", "reject"),
    ]
    assert (broken["inspection"], broken["error"]["code"]) == (None, "bad_image")
    assert api.post("/v1/models/flange/batches", **request).json() == items


@pytest.mark.usefixtures("either_storage")
def test_search_and_paging(api, good_photo, cracked_photo):
    for n in range(6):
        photo = cracked_photo if n % 3 == 0 else good_photo
        post(
            api, photo, part=f"P{n}", lot=f"L{n // 3}", station=f"S{n % 2}", captured_at=f"2027-01-0{n + 1}T01:00+02:00"
        )

    def found(**filters):
        return "".join(item["part"][1] for item in api.get("/v1/inspections", params=filters).json()["items"])

    page = api.get("/v1/inspections?limit=4").json()
    assert (found(limit=4), found(before=page["next"])) == ("5432", "10")
    assert (found(lot="L1", station="S1"), found(part="P2"), found(lot="%")) == ("53", "2", "")
    assert found(verdict="reject") == found(concept="crack") == "30"
    assert found(captured_since="2027-01-01T23:00Z", captured_until="2027-01-03T23:00Z") == "21"
    assert (found(since=page["items"][1]["created_at"]), found(until=page["items"][1]["created_at"])) == ("54", "3210")
    by_capture = {"captured_since": "2027-01-01T00:00Z", "limit": 2}
    assert found(**by_capture, before=api.get("/v1/inspections", params=by_capture).json()["next"]) == "32"
    assert found(concept="crack", verdict="pass") == ""
    assert found(since="2999-01-01T00:00Z") == ""


@pytest.mark.usefixtures("either_storage")
def test_the_queue_puts_doubt_first_and_mixes_in_audits(start, good_photo, cracked_photo):
    api = start(audit_rate=1)
    for n in range(11):
        post(api, cracked_photo, part=f"reject{n}")
    post(api, good_photo, part="audit")
    post(api, BLACK, part="doubtful")
    names = [item["part"] for item in api.get("/v1/queue").json()["items"]]
    assert (names[0], names[9], len(names)) == ("doubtful", "audit", 13)


@pytest.mark.usefixtures("either_storage")
def test_csv_keeps_users_text_as_text(api, cracked_photo):
    part = post(api, cracked_photo, part="=1+1", lot="a;=2")
    api.post(f"{part}/review", json={"verdict": "reject", "note": '@SUM(A1)\n"größe"'})
    for name in ("inspections", "log"):
        text = api.get(f"/v1/exports/{name}.csv").text
        (row,) = csv.DictReader(io.StringIO(text.removeprefix("\ufeff"), newline=""))
        assert (row["part"], row["note"]) == ("'=1+1", '\'@SUM(A1)\n"größe"')
        assert '"a;=2"' in text


@pytest.mark.usefixtures("either_storage")
def test_reviews_export_as_a_training_folder_without_the_models_guesses(api, good_photo, cracked_photo, tmp_path):
    answered, unnamed, novel = (
        post(api, photo) for photo in (cracked_photo, part_file(3, "rust"), part_file(4, "chip"))
    )
    answer(api, answered, crack=True, rust=False, other=False)
    for part, review in (
        (answered, {"verdict": "reject"}),
        (unnamed, {"verdict": "reject"}),
        (novel, {"verdict": "reject", "new_defect": "=Bent rim"}),
        (post(api, good_photo), {"verdict": "pass"}),
        (post(api, BLACK), {"verdict": "reject"}),
    ):
        assert api.post(f"{part}/review", json=review).status_code == 200
    post(api, part_file(5))
    assert "1 good and 3 defective" in flawlens("export-reviews", "flange", "--out", "again", cwd=tmp_path).stdout
    defects = {s.path.stem: s.concepts for s in read_dataset(tmp_path / "again").train if s.defective}
    assert defects == {
        answered[-32:]: {"crack": True, "rust": False},
        unnamed[-32:]: {},
        novel[-32:]: {"=Bent rim": True},
    }


@pytest.mark.usefixtures("either_storage")
def test_the_overview_counts_yield_defects_drift_and_overrules(api, good_photo, cracked_photo):
    parts = [post(api, cracked_photo, station="A") for _ in range(20)]
    post(api, good_photo, station="B")
    answer(api, parts[0], rust=True, crack=True)
    overview = api.get("/v1/models/flange/overview").json()
    assert [sum(period[name] for period in overview["periods"]) for name in ("parts", "passed")] == [21, 1]
    assert overview["defects"] == [["crack", 20], ["rust", 1]]
    assert [(d["station"], d["drifting"]) for d in overview["drift"]] == [("A", True), ("B", None)]
    assert overview["overruled"][0] == {"concept": "rust", "answers": 1, "overruled": 1}
    metrics = api.get("/metrics").text
    assert 'flawlens_score_drift{model="flange",station="A"} 1.0' in metrics
    assert 'flawlens_inspections_total{model="flange",verdict="reject"} 20.0' in metrics
