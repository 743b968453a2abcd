"""A photo comes in: inspect it, and acknowledge it only when the photo and its row are on disk."""

import random
from dataclasses import dataclass
from functools import cached_property

from sqlalchemy import Connection, bindparam, insert, select

from app.outbox import Outbox
from app.parts import Columns, Part, doubt, evidence_columns, load_part, model_columns, record_findings
from app.refusals import ConflictError
from app.registry import Registry
from app.schemas import PartDetails
from app.storage.database import Database, started
from app.storage.stores import PhotoStore
from app.storage.tables import evidence, inspections, now
from flawlens.bundle import checksum
from flawlens.images import decode, file_suffix
from flawlens.inspector import Inspection
from flawlens.records import Record

_FIND_RETRY = select(inspections.c.id, inspections.c.fingerprint).where(
    inspections.c.model == bindparam("model"), inspections.c.idempotency_key == bindparam("key")
)


@dataclass(frozen=True)
class Submission:
    model: str
    content: bytes
    details: PartDetails
    actor: str
    idempotency_key: str | None = None

    @cached_property
    def fingerprint(self) -> str:
        return checksum(checksum(self.content).encode() + self.details.model_dump_json().encode())


@dataclass(frozen=True)
class Intake:
    database: Database
    photos: PhotoStore
    registry: Registry
    outbox: Outbox
    audit_rate: float

    def submit(self, submission: Submission) -> tuple[Record, bool]:
        """The record, and whether it is new. A retry gets the record of the first attempt."""
        model = self.registry.live(submission.model)
        if submission.idempotency_key:
            with self.database.read() as connection:
                if earlier := self._first_attempt(connection, submission):
                    return earlier, False
        photo = decode(submission.content)
        suffix = file_suffix(submission.content)
        inspection = model.inspector.inspect_photo(photo, model.thresholds)
        del photo

        passed = inspection.result.verdict == "pass"
        audit = passed and random.random() < self.audit_rate
        image = self.photos.name(inspection.id, now(), suffix)
        self.photos.put(image, submission.content)
        row = {
            **model_columns(inspection),
            **dict(submission.details),
            "created_by": submission.actor,
            "idempotency_key": submission.idempotency_key,
            "fingerprint": submission.idempotency_key and submission.fingerprint,
            "image": image,
            "image_bytes": len(submission.content),
            "audit": audit,
            "doubt": doubt(inspection) if audit or not passed else None,
        }
        try:
            record = self._store(row, inspection, submission)
        except Exception as error:
            # If the connection broke during the commit, the row may be there after all, and needs its photo.
            if not getattr(error, "connection_invalidated", False):
                self.photos.remove(image)
            raise
        if record.id != inspection.id:
            self.photos.remove(image)
        return record, record.id == inspection.id

    def _store(self, row: Columns, inspection: Inspection, submission: Submission) -> Record:
        maps = evidence_columns(inspection.observation)
        with self.database.write() as connection:
            # A retry can overtake the attempt that it repeats.
            if submission.idempotency_key and (earlier := self._first_attempt(connection, submission)):
                return earlier
            # Stamped under the write lock, so that times rise with row numbers; search relies on it.
            part = Part({**row, "created_at": started(connection)}, inspection)
            record = part.record
            seq = connection.execute(insert(inspections), part.row).inserted_primary_key[0]  # type: ignore[index]
            connection.execute(insert(evidence), {"inspection": seq, **maps})
            record_findings(connection, seq, part)
            self.outbox.add(connection, "inspection", record, submission.actor)
        self.outbox.wake()
        return record

    def _first_attempt(self, connection: Connection, submission: Submission) -> Record | None:
        key = submission.idempotency_key
        found = connection.execute(_FIND_RETRY, {"model": submission.model, "key": key}).first()
        if found is None:
            return None
        if found.fingerprint != submission.fingerprint:
            raise ConflictError(f"The idempotency key '{key}' was already used for another photo or other details.")
        return load_part(connection, self.registry, found.id).record
