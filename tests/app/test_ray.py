"""A real Ray cluster on loopback, with usage reporting off."""

import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from ray.cluster_utils import Cluster

from flawlens.runtime import available_cpus
from tests.support import eventually, flawlens
from training.demo.render import render_dataset


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps every process on 127.0.0.1
        size = {"num_cpus": available_cpus(), "object_store_memory": 100 * 2**20}
        head = {"node_ip_address": "127.0.0.1", "include_dashboard": False, **size}
        running = Cluster(initialize_head=True, head_node_args=head)
        yield running
        running.shutdown()


def results(run):
    return [
        {name: value for name, value in json.loads(line).items() if name != "id"} for line in run.stdout.splitlines()
    ]


def test_an_archive_scores_the_same_on_ray_even_when_a_worker_is_killed(cluster, bundle, training_folder, tmp_path):
    shutil.copytree(training_folder / "good", tmp_path / "archive")
    (tmp_path / "archive/broken.jpg").write_text("x")
    command = ("inspect", bundle, "archive", "--json")
    (raylet,) = cluster.head_node.all_processes["raylet"]

    def busy_worker():
        search = ["pgrep", "-P", str(raylet.process.pid), "-f", "ray::_run"]
        return subprocess.run(search, capture_output=True, text=True).stdout.split()

    with ThreadPoolExecutor(1) as background:
        spread = background.submit(flawlens, *command, "--ray", cluster.address, cwd=tmp_path)
        os.kill(int(eventually(busy_worker, 60)[0]), signal.SIGKILL)
    here, there = results(flawlens(*command, cwd=tmp_path)), results(spread.result())
    assert len(here) == 101 and there[:-1] == here[:-1]
    assert spread.result().returncode == 1 and "broken.jpg is not a readable" in there[-1]["error"]


@pytest.mark.parametrize("command", ["scenarios --seeds 1 --scenario good-only", "tune --trials 1"])
def test_sweeps_and_trials_give_the_same_on_ray(cluster, tmp_path, command):
    render_dataset(tmp_path / "flange/train", good=14, per_defect=2)
    render_dataset(tmp_path / "flange/test", good=4, per_defect=1, first_seed=100)
    (tmp_path / "small.json").write_text('{"size": 128, "recipe": "paper", "epochs": 1}')
    printed = []
    for more in ((), ("--ray", cluster.address)):
        run = flawlens(*command.split(), "flange", "--config", "small.json", "--out", "runs", *more, cwd=tmp_path)
        assert run.returncode == 0 and ("Scoring" in run.stderr) != bool(more), run.stderr
        printed.append((run.stdout, [file.read_text() for file in (tmp_path / "runs").glob("*/*.json")]))
        shutil.rmtree(tmp_path / "runs")
    assert printed[0] == printed[1]
