"""Several replicas on a real PostgreSQL and a real S3 server, behind nginx, all on loopback.

python -m benchmarks.plant BUNDLE PHOTO      (needs postgres, SeaweedFS's weed and nginx on the PATH)
"""

import json
import os
import tempfile
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import typer
from sqlalchemy import insert, select

from app.storage.database import Postgres
from app.storage.tables import evidence, inspections
from benchmarks.backends import backends, nginx, two_replicas
from benchmarks.load import throughput, upload_request
from benchmarks.reliability import POST
from benchmarks.serving import KEY
from flawlens.client import Client, ServiceError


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


def _write_rate(database: Postgres) -> float:
    """The part of an inspection that replicas take turns at: its two rows, committed."""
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
