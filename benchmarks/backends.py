"""A real PostgreSQL, S3 server, nginx and replicas on loopback, for the benchmarks and the tests."""

import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg
from obstore.exceptions import BaseError
from obstore.store import S3Store

from benchmarks.serving import Server, free_port, run_server, serve_command
from flawlens.bundle import Bundle

DEPLOY = Path(__file__).parents[1] / "deploy"
BUCKET = "flawlens"


def _wait_for(check: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with suppress(OSError, psycopg.OperationalError, BaseError):
            check()
            return
        time.sleep(0.1)
    raise RuntimeError(f"{what} did not start")


@contextmanager
def _process(command: list[Any], log: Path, stop: int = 15, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("ab") as output, subprocess.Popen(command, stdout=output, stderr=output, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(stop)


@dataclass(frozen=True)
class Backends:
    postgres: str
    aws: dict[str, str]

    def new_installation(self) -> dict[str, str]:
        """The environment for an empty database and an empty part of the bucket."""
        name = f"plant_{uuid.uuid4().hex}"
        with psycopg.connect(f"{self.postgres}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        where = {"FLAWLENS_DATABASE_URL": f"{self.postgres}/{name}", "FLAWLENS_STORE_URL": f"s3://{BUCKET}/{name}"}
        return where | self.aws


@contextmanager
def backends() -> Iterator[Backends]:
    with tempfile.TemporaryDirectory() as name, ExitStack() as running:
        folder, port = Path(name), free_port()
        user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        if user:
            shutil.chown(folder, user)
        programs = Path(shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"))).parent
        create = [programs / "initdb", "-D", "pg", "-U", "flawlens", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(create, cwd=folder, user=user, check=True, capture_output=True)
        serve = [programs / "postgres", "-D", "pg", "-p", str(port), "-h", "127.0.0.1", "-k", ""]
        running.enter_context(_process(serve, folder / "log", stop=2, cwd=folder, user=user))

        ports = {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        aws = {
            "AWS_ACCESS_KEY_ID": "loopback",
            "AWS_SECRET_ACCESS_KEY": "for-loopback-only",
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_ALLOW_HTTP": "true",
        }
        (folder / "s3").mkdir()
        _wait_for(lambda: psycopg.connect(f"postgresql://flawlens@127.0.0.1:{port}/postgres").close(), "PostgreSQL")
        weed = ["sh", DEPLOY / "seaweedfs.sh", "-dir=s3", "-master.raftHashicorp", "-master.volumeSizeLimitMB=512"]
        weed += ["-volume.max=100", *(f"-{name}={number}" for name, number in ports.items())]
        master = f"127.0.0.1:{ports['master.port']}.{ports['master.port.grpc']}"
        where = {"SHELL_TARGET": master, "WEED_POSTGRES2_HOSTNAME": "127.0.0.1", "WEED_POSTGRES2_PORT": str(port)}
        running.enter_context(_process(weed, folder / "log", stop=9, cwd=folder, env=os.environ | aws | where))
        _wait_for((folder / "syncing").stat, "SeaweedFS")
        store = S3Store(
            BUCKET,
            config={k.lower(): v for k, v in aws.items() if "HTTP" not in k},
            client_options={"allow_http": True},
        )
        _wait_for(lambda: store.put("ready", b"ready"), "SeaweedFS")  # the first write makes the bucket
        yield Backends(f"postgresql://flawlens@127.0.0.1:{port}", aws)


@contextmanager
def nginx(folder: Path, replicas: list[Server]) -> Iterator[str]:
    """With the configuration that ships, but for its addresses."""
    port, servers = free_port(), "".join(f"server 127.0.0.1:{replica.port};" for replica in replicas)
    site = re.sub(r"resolver [^;]*;\s*server replica[^;]*;", servers, (DEPLOY / "nginx.conf").read_text()).replace(
        "listen 8000", f"listen 127.0.0.1:{port}"
    )
    scratch = "access_log off;" + "".join(
        f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/nginx.pid; events {{}} http {{ {scratch} {site} }}"
    )
    with _process(["nginx", "-e", "stderr", "-c", folder / "nginx.conf"], folder / "nginx.log"):
        _wait_for(lambda: socket.create_connection(("127.0.0.1", port)).close(), "nginx")
        yield f"http://127.0.0.1:{port}"


@contextmanager
def two_replicas(bundle: Path, folder: Path, environment: dict[str, str]) -> Iterator[list[Server]]:
    """Only the first has a models folder."""
    Bundle.open(bundle).copy_to(folder / "models-0/drill")
    with ExitStack() as running:
        commands = [serve_command(folder / f"models-{n}", folder / f"cache-{n}") for n in range(2)]
        yield [running.enter_context(run_server(command, folder / "log", environment)) for command in commands]
