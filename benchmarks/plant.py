"""Several replicas on a real PostgreSQL and a real S3 server, behind nginx, all on loopback.

python -m benchmarks.plant BUNDLE PHOTO      (needs postgres, SeaweedFS's weed and nginx on the PATH)
"""

import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import psycopg
import typer
from obstore.exceptions import BaseError
from obstore.store import S3Store

from benchmarks.load import throughput, upload_request
from benchmarks.reliability import POST
from benchmarks.serving import KEY, Server, free_port, run_server, serve_command
from flawlens.bundle import Bundle
from flawlens.client import Client, ServiceError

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
        where = {"MASTER": master, "WEED_POSTGRES2_HOSTNAME": "127.0.0.1", "WEED_POSTGRES2_PORT": str(port)}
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


@contextmanager
def _webhook(events: list[dict[str, Any]]) -> Iterator[dict[str, str]]:
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            with suppress(ValueError):  # its sender was killed
                events.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                self.send_response_only(204)
                self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        yield {"FLAWLENS_WEBHOOK_URL": f"http://127.0.0.1:{receiver.server_port}", "FLAWLENS_WEBHOOK_SECRET": "s"}
        receiver.shutdown()


def kill_a_replica(bundle: Path, photo: bytes, folder: Path, where: dict[str, str], seconds: float) -> dict[str, int]:
    """Six lines post and answer through nginx. A third of the way in, one replica gets SIGKILL."""
    acknowledged: dict[str, str] = {}
    answered: set[str] = set()
    refused: list[str] = []
    events: list[dict[str, Any]] = []
    with (
        _webhook(events) as hook,
        two_replicas(bundle, folder, where | hook) as replicas,
        nginx(folder, replicas) as url,
        Client(url, KEY) as client,
        ThreadPoolExecutor(6) as lines,
    ):
        until = time.monotonic() + seconds

        def line() -> None:
            while time.monotonic() < until:
                part = uuid.uuid4().hex
                acknowledged[part] = client.inspect("drill", photo, part=part).id
                try:
                    answered.add(client.intervene(acknowledged[part], {"other": True}, revision=0).id)
                except ServiceError:  # an answer has no idempotency key, so its caller decides whether to repeat it
                    refused.append(part)

        working = [lines.submit(line) for _ in range(6)]
        time.sleep(seconds / 3)
        before_the_kill = len(acknowledged)
        replicas[0].process.kill()
        for one in working:
            one.result()
        stored = Counter(summary.part for summary in client.search(model="drill"))
        logs = {part: len(client.log(part)) for part in acknowledged.values()}
        photos_lost = sum(client.image(part) != photo for part in acknowledged.values())
        for _ in range(300):
            if len({event["id"] for event in events}) < len(logs) + sum(logs.values()):
                time.sleep(0.1)
    first = list({event["id"]: (event["type"], event["inspection"]["id"]) for event in events}.values())
    place = {event: number for number, event in enumerate(first)}
    return {
        "before_the_kill": before_the_kill,
        "inspections": len(acknowledged),
        "answers": len(answered),
        "answers_refused": len(refused),
        "lost": len(acknowledged.keys() - stored.keys()) + photos_lost + sum(not logs[part] for part in answered),
        "recorded_twice": sum(count > 1 for count in (*stored.values(), *logs.values())),
        "events_missing": len(logs) + sum(logs.values()) - len(first),
        "events_out_of_order": sum(place["answer", part] < place["inspection", part] for part in answered),
        "events_sent_again": len(events) - len(first),
    }


def _processor_seconds(pids: list[int]) -> float:
    ticks = 0
    for pid in pids:
        with suppress(OSError):
            ticks += sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))
    return ticks / os.sysconf("SC_CLK_TCK")


def sizing(bundle: Path, photo: bytes, folder: Path, where: dict[str, str]) -> dict[str, float]:
    from app.storage.database import Postgres

    with two_replicas(bundle, folder, where) as replicas, nginx(folder, replicas) as url:
        pids, port = [replica.process.pid for replica in replicas], int(url.rpartition(":")[2])
        spent, rate = _processor_seconds(pids), throughput(port, upload_request(POST, photo), 15)
        spent = _processor_seconds(pids) - spent
        memory = max(replica.memory_mb("VmHWM") for replica in replicas)
    database = Postgres(where["FLAWLENS_DATABASE_URL"])
    with database.read() as connection:
        parts = connection.exec_driver_sql("SELECT count(*) FROM inspections").scalar_one()
        sizes = "SELECT pg_total_relation_size('inspections') + pg_total_relation_size('evidence')"
        size = connection.exec_driver_sql(sizes).scalar_one()
    return {
        "inspections_a_second": round(rate),
        "replica_core_ms_a_part": round(1000 * spent / parts, 1),
        "replica_memory_mb": round(memory),
        "database_kb_a_part": round(size / parts / 1000, 1),
        "writes_a_second": round(_write_rate(database)),
    }


def _write_rate(database: Any) -> float:
    """The part of an inspection that replicas take turns at: its two rows, committed."""
    from sqlalchemy import insert, select

    from app.storage.tables import evidence, inspections

    with database.read() as connection:
        row, maps = (dict(connection.execute(select(t).limit(1)).mappings().one()) for t in (inspections, evidence))
    del row["seq"]
    started = time.perf_counter()
    for _ in range(1000):
        with database.write() as connection:
            (seq,) = connection.execute(insert(inspections), row | {"id": uuid.uuid4().hex}).inserted_primary_key
            connection.execute(insert(evidence), maps | {"inspection": seq})
    return 1000 / (time.perf_counter() - started)


def main(bundle: Path, photo: Path, seconds: float = 30) -> None:
    with backends() as running, tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        print(kill_a_replica(bundle, photo.read_bytes(), Path(first), running.new_installation(), seconds), flush=True)
        print(sizing(bundle, photo.read_bytes(), Path(second), running.new_installation()))


if __name__ == "__main__":
    typer.run(main)
