"""Keeping the disk from filling: photos of unreviewed passes may go, and nothing else."""

import logging
import shutil
from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import ColumnElement, func, insert, select, update

from app.settings import GIGABYTE, Settings
from app.storage.database import Database
from app.storage.stores import PhotoStore
from app.storage.tables import inspections, now, removals

logger = logging.getLogger(__name__)

BATCH = 500
LOW_DISK_SHARE = 0.15
LOW_DISK_BYTES = 5 * GIGABYTE

columns = inspections.c
# Parts that wait for audit, or that a person has touched, are not removable.
REMOVABLE = (
    columns.image.is_not(None),
    columns.verdict == "pass",
    columns.revision == 0,
    columns.doubt.is_(None),
)


@dataclass(frozen=True)
class Retention:
    settings: Settings
    database: Database
    photos: PhotoStore

    def sweep(self) -> None:
        with self.database.turn("retention") as mine:
            if mine:
                self._apply_rules()
        if warning := self.disk_warning():
            logger.warning("disk space is low", extra={"detail": warning})

    def _apply_rules(self) -> None:
        if self.settings.retention_days:
            too_old = columns.created_at < now() - timedelta(days=self.settings.retention_days)
            while self._remove_oldest("age", float("inf"), too_old):
                pass
        if self.settings.retention_gb:
            with self.database.read() as connection:
                stored = connection.scalar(select(func.sum(columns.image_bytes)).where(columns.image.is_not(None)))
            excess = (stored or 0) - self.settings.retention_gb * GIGABYTE
            while excess > 0 and (freed := self._remove_oldest("size", excess)):
                excess -= freed

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.settings.data).free

    def disk_warning(self) -> str | None:
        total, _, free = shutil.disk_usage(self.settings.data)
        if self.settings.store_url or free >= max(LOW_DISK_SHARE * total, min(LOW_DISK_BYTES, total / 2)):
            return None
        return f"Only {free / GIGABYTE:.1f} GB of disk space is left. Inspections fail when it runs out."

    def _remove_oldest(self, rule: str, wanted_bytes: float, *conditions: ColumnElement[bool]) -> int:
        oldest = select(columns.seq, columns.image_bytes).where(*REMOVABLE, *conditions).order_by(columns.seq)
        chosen = []
        with self.database.read() as connection:  # the search may be long, so it holds no write lock
            for seq, size in connection.execute(oldest.limit(BATCH)).all():
                if wanted_bytes > 0:
                    chosen.append(seq)
                    wanted_bytes -= size
        if not chosen:
            return 0
        still_removable = (columns.seq.in_(chosen), *REMOVABLE)
        with self.database.write() as connection:
            found = select(columns.seq, columns.id, columns.image, columns.image_bytes).where(*still_removable)
            rows = connection.execute(found.order_by(columns.seq)).all()
            if not rows:
                return 0
            freed: int = sum(row.image_bytes for row in rows)
            span = {"first_inspection": rows[0].id, "last_inspection": rows[-1].id}
            entry = {"rule": rule, "images": len(rows), "bytes": freed, **span}
            connection.execute(update(inspections).where(*still_removable).values(image=None))
            connection.execute(insert(removals), {"at": now(), **entry})
        for done, row in enumerate(rows):
            try:
                self.photos.remove(row.image)
            except OSError:  # their names are put back, so that the next sweep finds them
                with self.database.write() as connection:
                    for left in rows[done:]:
                        connection.execute(update(inspections).where(columns.seq == left.seq).values(image=left.image))
                raise
        logger.info("photos removed", extra=entry)
        return freed
