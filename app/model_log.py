"""The log of a model's changes. Its newest entry, proposals aside, is the model's state on every replica."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from sqlalchemy import Connection, insert, select, update

from app.refusals import ConflictError
from app.schemas import ModelChange
from app.storage.database import started
from app.storage.tables import model_changes, versions
from flawlens.manifest import Thresholds

NEVER = datetime(1970, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class ModelLog:
    name: str
    changes: list[ModelChange]  # newest first
    added: dict[str, datetime]  # each known version, newest first
    last_in_folder: str | None

    @classmethod
    def read(cls, connection: Connection, name: str) -> Self:
        entries = select(model_changes).where(model_changes.c.model == name).order_by(model_changes.c.seq.desc())
        changes = [ModelChange.model_validate(row) for row in connection.execute(entries).mappings()]
        known = connection.execute(
            select(versions).where(versions.c.model == name).order_by(versions.c.added_at.desc())
        ).all()
        newest = max(known, key=lambda row: row.seen_in_folder_at, default=None)
        return cls(name, changes, {row.version: row.added_at for row in known}, newest.version if newest else None)

    @property
    def served(self) -> list[ModelChange]:
        return [change for change in self.changes if change.action != "propose"]

    @property
    def live(self) -> ModelChange | None:
        return next((change for change in self.served[:1] if change.action != "retire"), None)

    def was_served(self, version: str) -> bool:
        return any(change.version == version for change in self.served)

    def last_thresholds(self, version: str) -> Thresholds | None:
        return next((change.thresholds for change in self.served if change.version == version), None)

    def previous_version(self) -> str:
        """After a rollback, the one before that."""
        trail: list[str] = []
        for change in reversed(self.served):
            if change.action == "rollback":
                trail.pop()
            elif trail[-1:] != [change.version]:
                trail.append(change.version)
        if len(trail) < 2:
            raise ConflictError(f"'{self.name}' has no earlier version to go back to.")
        return trail[-2]

    def append(
        self, connection: Connection, actor: str, action: str, version: str, thresholds: Thresholds, in_folder: bool
    ) -> None:
        """Refuses if the log has grown since it was read, as it does when two replicas act at once."""
        if len(self.read(connection, self.name).changes) != len(self.changes):
            raise ConflictError(f"Someone else has just changed '{self.name}'. Look again, and repeat this if need be.")
        at, which = started(connection), {"model": self.name, "version": version}
        if version not in self.added:
            connection.execute(insert(versions), {**which, "added_at": at, "seen_in_folder_at": NEVER})
        if in_folder:
            connection.execute(update(versions).filter_by(**which).values(seen_in_folder_at=at))
        limits = {"review_threshold": thresholds.review, "reject_threshold": thresholds.reject}
        connection.execute(insert(model_changes), {**which, **limits, "at": at, "actor": actor, "action": action})
