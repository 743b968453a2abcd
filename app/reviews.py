"""What people do to a part: answer concepts, close it, reopen it. Each change is logged with it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy import Connection, delete, insert, select, update

from app.outbox import Outbox
from app.parts import NOT_REVIEWED, Part, doubt, load_part, record_findings
from app.refusals import ConflictError, NotFoundError
from app.registry import Registry
from app.schemas import InterventionRequest, ReviewRequest
from app.storage.database import Database, started
from app.storage.tables import findings, inspections, log
from flawlens.inspector import Inspection
from flawlens.records import LogEntry, Record


@dataclass(frozen=True)
class Reviews:
    database: Database
    registry: Registry
    outbox: Outbox

    def part(self, inspection_id: str) -> Part:
        with self.database.read() as connection:
            return load_part(connection, self.registry, inspection_id)

    def photo_name(self, inspection_id: str) -> str:
        with self.database.read() as connection:
            row = connection.execute(select(inspections.c.image).where(inspections.c.id == inspection_id)).first()
        if row is None or row.image is None:
            raise NotFoundError(
                "Retention has removed this photo." if row else f"No inspection has the id '{inspection_id}'."
            )
        name: str = row.image
        return name

    def with_log(self, inspection_id: str) -> tuple[Part, list[LogEntry]]:
        with self.database.read() as connection:
            part = load_part(connection, self.registry, inspection_id)
            return part, _entries(connection, part)

    def intervene(self, inspection_id: str, request: InterventionRequest, actor: str) -> Record:
        with self._changing(inspection_id, request.revision) as (connection, part):
            answered = part.inspection.intervene(request.concepts)
            if part.row["reviewed_at"]:
                raise ConflictError(f"{part.row['reviewed_by']} has closed this part. Reopen it first.")
            if request.revision is None:
                _protect_answers(connection, part, request.concepts, actor)
            changes = {
                "answers": answered.answers,
                "score": answered.result.score,
                **_open_state(part, answered),
            }
            record = self._commit(connection, part, answered, changes, "answer", actor, request.concepts)
        self.outbox.wake()
        return record

    def close(self, inspection_id: str, request: ReviewRequest, actor: str) -> Record:
        with self._changing(inspection_id, request.revision) as (connection, part):
            _protect_review(part, request.revision, actor)
            if request.verdict == "pass":
                _check_may_pass(part.inspection, request)
            changes = {
                "verdict": request.verdict,
                "doubt": None,
                "reviewed_at": started(connection),
                "reviewed_by": actor,
                "note": request.note,
                "new_defect": request.new_defect,
            }
            record = self._commit(connection, part, part.inspection, changes, "review", actor, {})
        self.outbox.wake()
        return record

    def reopen(self, inspection_id: str, revision: int | None, actor: str) -> Record:
        with self._changing(inspection_id, revision) as (connection, part):
            if not part.row["reviewed_at"]:
                raise ConflictError("This part is not closed.")
            _protect_review(part, revision, actor)
            changes = {**NOT_REVIEWED, **_open_state(part, part.inspection)}
            record = self._commit(connection, part, part.inspection, changes, "reopen", actor, {})
        self.outbox.wake()
        return record

    @contextmanager
    def _changing(self, inspection_id: str, revision: int | None) -> Iterator[tuple[Connection, Part]]:
        if self.database.is_shared:  # its version may have to be fetched, and every line waits for the write lock
            self.part(inspection_id)
        with self.database.write() as connection:
            part = load_part(connection, self.registry, inspection_id)
            if revision not in (None, part.row["revision"]):
                raise ConflictError(f"Someone changed this part first. It is now at revision {part.row['revision']}.")
            yield connection, part

    def _commit(
        self,
        connection: Connection,
        before: Part,
        inspection: Inspection,
        changes: Mapping[str, object],
        action: str,
        actor: str,
        concepts: Mapping[str, bool | None],
    ) -> Record:
        seq = before.row["seq"]
        changes = {**changes, "revision": before.row["revision"] + 1}
        after = Part({**before.row, **changes}, inspection)
        connection.execute(update(inspections).where(inspections.c.seq == seq), changes)
        connection.execute(delete(findings).where(findings.c.inspection == seq))
        record_findings(connection, seq, after)
        entry = {
            "inspection": seq,
            "at": started(connection),
            "actor": actor,
            "action": action,
            "concepts": concepts,
            "score_before": before.row["score"],
            "score_after": after.row["score"],
            "verdict_before": before.row["verdict"],
            "verdict_after": after.row["verdict"],
            "model_version": before.row["version"],
            **{name: after.row[name] for name in ("revision", "note", "new_defect")},
        }
        connection.execute(insert(log), entry)
        record = after.record
        self.outbox.add(connection, action, record, actor)
        return record


def _open_state(part: Part, inspection: Inspection) -> dict[str, object]:
    """A part that a person has touched waits in the queue, in its old place, until it is closed."""
    place = part.row["doubt"]
    return {"verdict": inspection.result.verdict, "doubt": doubt(inspection) if place is None else place}


def _entries(connection: Connection, part: Part) -> list[LogEntry]:
    rows = connection.execute(select(log).where(log.c.inspection == part.row["seq"]).order_by(log.c.seq))
    return [LogEntry.model_validate(row) for row in rows.mappings()]


def _protect_answers(connection: Connection, part: Part, changes: Mapping[str, bool | None], actor: str) -> None:
    standing = part.inspection.answers
    for name in (name for name in changes if name in standing and changes[name] != standing[name]):
        # Repeating someone's answer does not make it yours to change.
        for entry in reversed(_entries(connection, part)):
            if entry.concepts.get(name, standing[name]) != standing[name]:
                break
            if name in entry.concepts and entry.actor != actor:
                raise ConflictError(
                    f"{entry.actor} answered '{name}'. To change that, send revision {part.row['revision']}."
                )


def _protect_review(part: Part, revision: int | None, actor: str) -> None:
    if revision is None and part.row["reviewed_by"] not in (None, actor):
        raise ConflictError(
            f"{part.row['reviewed_by']} closed this part. To change that, send revision {part.row['revision']}."
        )


def _check_may_pass(inspection: Inspection, request: ReviewRequest) -> None:
    named = request.new_defect and f"A part with a confirmed defect ({request.new_defect}) cannot pass."
    if objection := inspection.why_it_cannot_pass or named:
        raise ConflictError(objection)
