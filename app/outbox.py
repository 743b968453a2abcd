"""Events for other systems. Each is stored with the change that caused it, and sent until it is accepted."""

import logging
import threading
import uuid
from collections.abc import Mapping
from datetime import datetime

from pydantic import BaseModel
from sqlalchemy import Connection, delete, func, insert, select, update

from app.channels import Channel, Message, RefusedEventError
from app.storage.database import Database
from app.storage.tables import now, outbox
from flawlens.records import TRIAL_STATION, Record

logger = logging.getLogger(__name__)

BATCH = 100
POLL_SECONDS = 0.5  # for what other replicas have left
SET_ASIDE = " (refused)"
FIRST_RETRY_SECONDS = 0.25
LONGEST_RETRY_SECONDS = 30


class Event(BaseModel):
    id: str
    type: str
    at: datetime
    actor: str
    inspection: Record


class Outbox:
    def __init__(self, database: Database, channels: Mapping[str, Channel]) -> None:
        self._database = database
        self._channels = channels
        self._news = {name: threading.Event() for name in channels}
        self._stopping = threading.Event()
        self._couriers = [threading.Thread(target=self._run, args=(name,), daemon=True) for name in channels]

    def add(self, connection: Connection, kind: str, record: Record, actor: str) -> None:
        if self._channels and record.station != TRIAL_STATION:
            event = Event(id=uuid.uuid4().hex, type=kind, at=now(), actor=actor, inspection=record)
            message = {"event_id": event.id, "topic": kind, "payload": event.model_dump_json()}
            connection.execute(insert(outbox), [{"channel": name, **message} for name in self._channels])

    def wake(self) -> None:
        for news in self._news.values():
            news.set()

    def backlog(self) -> dict[str, int]:
        with self._database.read() as connection:
            counts = connection.execute(select(outbox.c.channel, func.count()).group_by(outbox.c.channel))
            return dict.fromkeys(self._channels, 0) | dict(counts.all())

    def start(self) -> None:
        with self._database.write() as connection:  # the receiver may have been mended since
            for name in self._channels:
                connection.execute(update(outbox).where(outbox.c.channel == name + SET_ASIDE).values(channel=name))
        for courier in self._couriers:
            courier.start()

    def stop(self) -> None:
        self._stopping.set()
        self.wake()
        for courier in self._couriers:
            courier.join()

    def _run(self, name: str) -> None:
        pause = FIRST_RETRY_SECONDS
        while not self._stopping.is_set():
            self._news[name].clear()
            try:
                with self._database.turn(f"send {name}") as mine:
                    sent = mine and self._send_batch(name)
                if not sent and not self._stopping.is_set():
                    self._news[name].wait(POLL_SECONDS if self._database.is_shared else None)
                pause = FIRST_RETRY_SECONDS
            except Exception as error:  # whatever failed, the event is still stored
                logger.warning("delivery failed", extra={"channel": name, "cause": str(error), "retry_in": pause})
                self._stopping.wait(pause)
                pause = min(2 * pause, LONGEST_RETRY_SECONDS)
        self._channels[name].close()

    def _send_batch(self, name: str) -> int:
        """In order, so that a receiver never sees an override before its inspection."""
        with self._database.read() as connection:
            oldest = select(outbox).where(outbox.c.channel == name).order_by(outbox.c.seq).limit(BATCH)
            rows = connection.execute(oldest).all()
        sent = []
        try:
            for row in rows:
                if self._stopping.is_set():
                    break
                try:
                    self._channels[name].send(Message(row.event_id, row.topic, row.payload.encode()))
                    sent.append(row.seq)
                except RefusedEventError as error:  # one such event must not hold up all the later ones
                    logger.error("event set aside", extra={"event": row.event_id, "cause": str(error)})
                    with self._database.write() as connection:
                        connection.execute(
                            update(outbox).where(outbox.c.seq == row.seq).values(channel=name + SET_ASIDE)
                        )
        finally:
            if sent:
                with self._database.write() as connection:
                    connection.execute(delete(outbox).where(outbox.c.seq.in_(sent)))
        return len(rows)
