"""`flawlens concepts`, against a scripted endpoint that can see which rendered part it is shown."""

import json
import re
import threading
import time

import pytest
from typer.testing import CliRunner

from app.cli import cli
from benchmarks.serving import free_port
from flawlens import FlawlensError
from tests.support import scripted_server
from training.data.folders import read_dataset
from training.data.samples import ConceptSpec, Sample
from training.demo.render import render_dataset
from training.labelling import chat
from training.labelling.quality import agreement, weak_concepts

VOCABULARY = "Concept;Kind\nsplit;defect\nround rim;normal\n"


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(chat, "FIRST_PAUSE_SECONDS", 0.001)
    render_dataset(tmp_path / "flange", good=6, per_defect=1)
    (tmp_path / "flange/vocabulary.csv").write_text(VOCABULARY)
    return tmp_path / "flange"


def said(content):
    return 200, {"choices": [{"message": {"content": content if isinstance(content, str) else json.dumps(content)}}]}


def shown(data, body):
    """The photo's path in the data folder."""
    url = body["messages"][0]["content"][0]["image_url"]["url"]
    return next(path.relative_to(data).as_posix() for path in data.glob("*/*.jpg") if chat._data_uri(path) == url)


def truthful(data, body):
    names = body["response_format"]["json_schema"]["schema"]["required"]
    return said({name: "rim" in name or shown(data, body).startswith("crack") for name in names})


def run(data, url, *more):
    arguments = ["concepts", str(data), "--endpoint", url, "--model", "tiny", *map(str, more)]
    return CliRunner().invoke(cli, arguments, catch_exceptions=False).stdout


def labels(data):
    return {s.path.relative_to(data).as_posix(): dict(s.concepts) for s in read_dataset(data).train}


def test_discovery_covers_every_type_groups_and_drops_near_duplicates(data):
    (data / "vocabulary.csv").unlink()
    named = {
        "good": ["Round rim", "other"],
        "crack": ["dark line", "split metal"],
        "rust": ["discoloration"],
        "chip": ["discolouration"],
        "scratch": ["line a"] * 9,
    }
    groups = [{"members": ["dark line", "split metal"], "name": "Split", "description": "=A jagged line"}]

    def answer(_path, body):
        step = body["response_format"]["json_schema"]["name"]
        if step == "Sighting":
            return said({"description": "A part", "concepts": named[shown(data, body).partition("/")[0]]})
        return said({"groups": groups}) if step == "Grouping" else truthful(data, body)

    with scripted_server(answer) as server:
        run(data, server.url, "--vocabulary-only")
        assert len(server.requests) == 6 and not (data / "concepts.csv").exists()
        assert len(read_dataset(data).concepts) == 4
        assert "model-labelled by tiny" in run(data, server.url)
    dataset = read_dataset(data)
    kinds = {concept.name: concept.kind for concept in dataset.concepts}
    defects = ("chip", "crack", "rust", "scratch", "discoloration", "line_a", "split")
    assert kinds == dict.fromkeys(defects, "defect") | {"round_rim": "normal"}
    assert dataset.labelled_by_model == "tiny" and '"\'=A jagged line"' in (data / "vocabulary.csv").read_text()
    assert {(path, body["temperature"]) for path, _, body in server.requests} == {("/v1/chat/completions", 0)}
    assert not any("rejected" in json.dumps(body["messages"][0]["content"][1]) for _, _, body in server.requests[6:])


def test_a_failed_reply_is_retried_then_left_empty_and_a_rerun_pays_only_for_it(data):
    troubles = {
        "crack/00007.jpg": [(429, {}), (500, {}), said('```json\n{"split": true, "round rim": true}\n```')],
        "rust/00008.jpg": [said("no idea"), said({"split": "no", "round rim": True}), said({"split": False})],
        "good/00000.jpg": [said({"split": True, "round rim": True})],
    }

    def answer(_path, body):
        waiting = troubles.get(shown(data, body))
        return waiting.pop(0) if waiting else truthful(data, body)

    with scripted_server(answer) as server:
        printed = run(data, f"{server.url}/v1/")
        assert "1 photos are left unlabelled" in printed and "On 1 photos the model contradicted" in printed
        found = labels(data)
        assert (found["rust/00008.jpg"], found["crack/00007.jpg"]["split"]) == ({}, True)
        assert found["good/00000.jpg"] == {"split": False, "round rim": True}
        server.requests.clear()
        run(data, server.url)
    assert len(server.requests) == 1 and labels(data)["rust/00008.jpg"] == {"split": False, "round rim": True}


def test_a_persons_labels_are_kept_and_compared_with(data):
    (data / "concepts.csv").write_text(
        "image,split,round rim\ncrack/00007.jpg,1,1\nchip/00009.jpg,1,0\ngood/00001.jpg,0,1\n"
    )
    own = (data / "concepts.csv").read_bytes()
    with scripted_server(lambda _path, body: truthful(data, body)) as server:
        assert re.search(r"split +\| 0.88 +\| 1.00 +\| 0.50", run(data, server.url))
        assert (data / "concepts.csv").read_bytes() == own and (data / "concepts.model-labelled.csv").is_file()
        assert read_dataset(data).labelled_by_model is None

        (data / "concepts.csv").unlink()
        run(data, server.url)
        corrected = (data / "concepts.csv").read_text().replace("0,1", "0,0", 1)
        (data / "concepts.csv").write_text(corrected)
        assert "is unchanged" in run(data, server.url)
    assert (data / "concepts.csv").read_text() == corrected
    assert read_dataset(data).labelled_by_model == "tiny, then edited"


def test_requests_are_bounded_and_carry_the_key(data, monkeypatch):
    monkeypatch.setenv("FLAWLENS_VLM_KEY", "secret")
    places, over = threading.Semaphore(2), []

    def answer(_path, _body):
        over.append(not places.acquire(blocking=False))
        time.sleep(0.05)
        places.release()
        return said({"split": False, "round rim": True})

    with scripted_server(answer) as server:
        run(data, server.url, "--concurrency", 2)
    assert over == [False] * 10 and server.requests[0][1]["Authorization"] == "Bearer secret"


@pytest.mark.parametrize(
    ("answer", "message"),
    [((404, {}), "refused 'tiny'"), ((307, {}), "answered 307"), ((500, {}), "answered 500"), (said("?"), "schema")],
)
def test_an_endpoint_that_never_works_stops_the_run_and_writes_no_labels(data, answer, message):
    with scripted_server(lambda _path, _body: answer) as server, pytest.raises(FlawlensError, match=message):
        run(data, server.url)
    assert not (data / "concepts.csv").exists()


@pytest.mark.parametrize(("line", "message"), [("```", "not a name"), ("Split", "earlier row"), ("other", "reserved")])
def test_a_bad_vocabulary_is_refused_before_any_request(data, line, message):
    (data / "vocabulary.csv").write_text(VOCABULARY + line)
    with pytest.raises(FlawlensError, match=f"line 4: .*{message}"):
        run(data, f"http://127.0.0.1:{free_port()}")


def test_a_wrong_address_is_named(data):
    for url, message in ((f"http://127.0.0.1:{free_port()}", "cannot be reached"), ("localhost:11434", "a URL")):
        with pytest.raises(FlawlensError, match=message):
            run(data, url)


def test_weak_concepts_are_named(tmp_path):
    samples = [Sample(tmp_path / str(n), "bad" if n < 20 else "good", str(n)) for n in range(60)]
    rules = {"fine": range(12), "twin": range(12), "rare": [15], "label": range(20), "always": range(60)}
    concepts = [ConceptSpec(name, "", "defect") for name in rules]
    answers = {sample: {name: n in rule for name, rule in rules.items()} for n, sample in enumerate(samples)}
    assert dict(weak_concepts(concepts, samples, answers)) == {
        "twin": "repeats fine",
        "rare": "too rare: on 1 photos",
        "label": "only copies the label",
        "always": "on nearly every photo",
    }
    truth = {sample.path: {"Fine": n < 24} for n, sample in enumerate(samples)}
    assert agreement(concepts, answers, truth)[0] == ("fine", "0.80", "1.00", "0.50")
