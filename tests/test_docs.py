"""The docs' commands. Those in `sh` blocks are run, in the order that a new user meets them; the rest must parse."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from app.cli import cli
from benchmarks.serving import KEY, run_server, serve_command
from training.demo.render import render_dataset, render_line

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BEFORE_SERVING = ("training", "evaluation", "labelling", "adaptation")


def blocks(page, language):
    return [code for kind, code in re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.DOTALL) if kind == language]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses_and_every_link_leads_somewhere(page):
    for line in re.findall(r"^flawlens .*", "".join(blocks(page, "") + blocks(page, "sh")), re.MULTILINE):
        command, arguments = typer.main.get_command(cli), shlex.split(line, comments=True)[1:]
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        command.make_context("flawlens", arguments)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_a_new_user_can_follow_the_manual(tmp_path):
    render_dataset(tmp_path / "photos", good=20, per_defect=4)
    render_dataset(tmp_path / "labelled-photos", good=5, per_defect=1, first_seed=100)
    render_line(tmp_path / "new-photos", 9, first_seed=200)
    shutil.copy(tmp_path / "labelled-photos/crack/00106.jpg", tmp_path / "part.jpg")
    variables = os.environ | {"KEY": KEY, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def run(program, code):
        done = subprocess.run([*program, code], cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, code + done.stderr
        return done.stdout

    def follow(name, url=""):
        page = ROOT / "docs" / f"{name}.md"
        examples = [(["bash", "-ec"], code) for code in blocks(page, "sh")]
        examples += [([sys.executable, "-c"], f"key = {KEY!r}\n{code}") for code in blocks(page, "python")]
        assert examples
        return [run(program, code.replace("http://127.0.0.1:8000", url)) for program, code in examples]

    for name in BEFORE_SERVING:
        follow(name)
    with run_server(serve_command(tmp_path / "models", tmp_path / "data"), tmp_path / "log") as server:
        posted, from_python = follow("integration", server.url)
        assert json.loads(posted)["verdict"] == from_python.strip() != "pass"
        server.http().post(f"/v1/inspections/{json.loads(posted)['id']}/review", json={"verdict": "reject"})
        follow("reviewing")
        follow("deployment")
    made = ("overlays", "overlay.jpg", "evaluation/report.html", "more-photos", "adapted", "reviewed/defective", "copy")
    assert [name for name in made if not (tmp_path / name).exists()] == []
