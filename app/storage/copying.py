"""Copying a whole installation: into a folder as a backup, or from one to PostgreSQL and a bucket."""

import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

from sqlalchemy import Connection, insert, select, update

from app.storage.database import DATABASE_FILE
from app.storage.stores import Stores
from app.storage.tables import inspections, metadata, versions
from flawlens.durable import new_folder
from flawlens.errors import FlawlensError
from flawlens.parallel import parallel_map

ROWS_AT_ONCE, PHOTOS_AT_ONCE = 1000, 8


def back_up(source: Stores, out: Path) -> Counter[str]:
    with new_folder(out) as staging:
        staging.chmod(0o700)
        target = Stores.local(staging)
        with closing(target.database):
            return copy_installation(source, target)


def move(data: Path, target: Stores) -> Counter[str]:
    """Nothing is taken out of the folder."""
    try:
        with closing(sqlite3.connect(data / DATABASE_FILE, timeout=1)) as alone:
            alone.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
    except sqlite3.OperationalError as error:
        raise FlawlensError(f"Stop the server on {data} first: what it took in from now on would be left") from error
    source = Stores.local(data)
    with closing(source.database):
        return copy_installation(source, target)


def copy_installation(source: Stores, target: Stores) -> Counter[str]:
    """Returns how many of each thing there were. The rows appear at once, after every file that they name."""
    copied: Counter[str] = Counter()
    with target.database.loading() as into:
        if taken := next((t.name for t in metadata.sorted_tables if into.execute(select(t).limit(1)).first()), None):
            raise FlawlensError(f"{target.database.name} is in use: it has {taken}. The copy needs an empty one")
        with source.database.snapshot() as snapshot:
            for table in metadata.sorted_tables:
                rows = snapshot.execute(select(table), execution_options={"yield_per": ROWS_AT_ONCE}).mappings()
                for some in rows.partitions():
                    # PostgreSQL's text cannot hold NUL, which a note could.
                    cleaned = [
                        {k: v.replace("\0", "\ufffd") if isinstance(v, str) else v for k, v in row.items()}
                        for row in some
                    ]
                    into.execute(insert(table), cleaned)
                    copied[table.name] += len(some)
        for version in into.scalars(select(versions.c.version).distinct()).all():
            target.bundles.keep(source.bundles.open(version), upload=True)
        copied += _copy_photos(source, target, into)
    return copied


def _copy_photos(source: Stores, target: Stores, into: Connection) -> Counter[str]:
    seq, image = inspections.c.seq, inspections.c.image

    def copy(name: str) -> bool:
        try:
            content = source.photos.get(name)
        except FileNotFoundError:
            return False
        target.photos.put(name, content)
        return True

    copied, last = Counter[str](), 0
    stored = select(seq, image).where(image.is_not(None)).order_by(seq).limit(ROWS_AT_ONCE)
    while rows := into.execute(stored.where(seq > last)).all():
        for row, was_there in zip(rows, parallel_map(copy, (row.image for row in rows), PHOTOS_AT_ONCE), strict=True):
            copied["photos"] += was_there
            if not was_there:
                with source.database.read() as live:
                    copied["missing"] += bool(live.scalar(select(image).where(seq == row.seq)))  # or retention took it
                into.execute(update(inspections).where(seq == row.seq).values(image=None))
        last = rows[-1].seq
    return copied
