"""SQLite or PostgreSQL. On both, writers take turns, so rows are numbered in the order that they were committed."""

import sqlite3
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from datetime import datetime
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from alembic.util import CommandError
from sqlalchemy import URL, Connection, Engine, create_engine, event, func, make_url, select, text
from sqlalchemy.exc import ArgumentError, DatabaseError

from app.refusals import UnavailableError
from app.storage.tables import metadata, now
from flawlens.errors import FlawlensError

DATABASE_FILE = "flawlens.db"
MIGRATIONS = Path(__file__).with_name("migrations")
STARTED = "started"  # in a writing connection's `info`: the time, on a clock that all replicas share
# A replica that hangs, or loses its network, in the middle of a write holds up the others for this long.
ABANDONED_SECONDS = 10


class Database(ABC):
    is_shared: bool

    def __init__(self, name: str, engine: Engine, timeout_seconds: float) -> None:
        self.name, self.engine, self._timeout_seconds = name, engine, timeout_seconds
        self._writer = threading.Lock()
        self._migrate()

    def read(self) -> AbstractContextManager[Connection]:
        return self.engine.connect()

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """One transaction, on disk when the block ends."""
        # Waiting on a lock wakes at once, where SQLite's own busy handler sleeps and polls.
        if not self._writer.acquire(timeout=self._timeout_seconds):
            raise UnavailableError("The database is busy or locked. Nothing was saved.")
        try:
            with self._transaction() as connection:
                yield connection
        finally:
            self._writer.release()

    @abstractmethod
    def _transaction(self) -> AbstractContextManager[Connection]: ...

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[Connection]:
        """Every read in the block sees the same moment."""

    def turn(self, task: str) -> AbstractContextManager[bool]:
        """Whether this server may do the task now. Of several replicas, only one at a time may."""
        return nullcontext(True)

    @abstractmethod
    def loading(self) -> AbstractContextManager[Connection]:
        """A write of any length, for rows that bring their own numbers."""

    def _before_upgrade(self, revision: str) -> None:  # noqa: B027
        """A chance to keep a way back."""

    def close(self) -> None:
        self.engine.dispose()

    def _migrate(self) -> None:
        config = Config()
        config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        try:
            with self.read() as connection:
                revision = MigrationContext.configure(connection).get_current_revision()
            if revision and ScriptDirectory.from_config(config).get_revision(revision).nextrev:
                self._before_upgrade(revision)
            with self.write() as connection:
                config.attributes["connection"] = connection
                command.upgrade(config, "head")
        except CommandError as error:
            raise FlawlensError(f"{self.name} was made by a newer Flawlens: upgrade this one") from error
        except DatabaseError as error:
            raise FlawlensError(f"{self.name} cannot be opened: {str(error.orig).splitlines()[0]}") from error


class Sqlite(Database):
    is_shared = False

    def __init__(self, data: Path, timeout_seconds: float = 5) -> None:
        path = data / DATABASE_FILE
        engine = create_engine(
            URL.create("sqlite", database=str(path)),
            # The driver's own BEGIN comes too late for a read that is followed by a write.
            connect_args={"timeout": timeout_seconds, "isolation_level": None},
            max_overflow=-1,
        )
        event.listen(engine, "connect", _configure)
        super().__init__(str(path), engine, timeout_seconds)

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        with self.engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            connection.info[STARTED] = now()
            yield connection

    @contextmanager
    def snapshot(self) -> Iterator[Connection]:
        with self.engine.begin() as connection:
            connection.exec_driver_sql("BEGIN")
            yield connection

    def loading(self) -> AbstractContextManager[Connection]:
        return self.write()

    def _before_upgrade(self, revision: str) -> None:
        with (
            closing(sqlite3.connect(self.name)) as live,
            closing(sqlite3.connect(f"{self.name}.schema-{revision}")) as copy,
        ):
            live.backup(copy)


def _configure(connection: sqlite3.Connection, _record: object) -> None:
    """These reset on each connection. WAL with less than FULL can lose commits in a power cut."""
    for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")


def _lock_number(name: str) -> int:
    return zlib.crc32(f"flawlens {name}".encode())


_TAKE_WRITE_TURN = text(f"SELECT clock_timestamp() FROM pg_advisory_xact_lock({_lock_number('write')})")


class Postgres(Database):
    is_shared = True

    def __init__(self, url: str, timeout_seconds: float = 5) -> None:
        try:
            address = make_url(url).set(drivername="postgresql+psycopg")
        except (ArgumentError, ValueError):
            address = None
        if address is None or "@" in f"{address.host}{address.database}":  # the library's message shows the password
            raise FlawlensError("FLAWLENS_DATABASE_URL cannot be read. In a password, write @ as %40 and / as %2F")
        limits = {"lock_timeout": timeout_seconds, "idle_in_transaction_session_timeout": ABANDONED_SECONDS}
        options = [f"-c {name}={round(1000 * seconds)}" for name, seconds in limits.items()]
        engine = create_engine(
            address,
            connect_args={
                "connect_timeout": max(2, round(timeout_seconds)),
                "tcp_user_timeout": 1000 * ABANDONED_SECONDS,
                "options": " ".join(
                    [*options, "-c synchronous_commit=on", f"-c tcp_keepalives_idle={ABANDONED_SECONDS}"]
                ),
            },
            isolation_level="AUTOCOMMIT",  # a read is one round trip, and holds nothing open
            pool_size=8,
            max_overflow=8,
            pool_timeout=timeout_seconds,
        )
        self._transactional = engine.execution_options(isolation_level="READ COMMITTED")
        super().__init__(f"The database '{address.database}' on {address.host}", engine, timeout_seconds)

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        with self._transactional.begin() as connection:
            connection.info[STARTED] = connection.scalar(_TAKE_WRITE_TURN)
            yield connection

    @contextmanager
    def snapshot(self) -> Iterator[Connection]:
        with self.engine.execution_options(isolation_level="REPEATABLE READ").begin() as connection:
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
            yield connection

    @contextmanager
    def turn(self, task: str) -> Iterator[bool]:
        """The lock ends with its connection, so a replica that dies frees it."""
        with self.read() as connection:
            mine = bool(connection.scalar(select(func.pg_try_advisory_lock(_lock_number(task)))))
            try:
                yield mine
            finally:
                if mine:
                    connection.scalar(select(func.pg_advisory_unlock(_lock_number(task))))

    @contextmanager
    def loading(self) -> Iterator[Connection]:
        with self.write() as connection:
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
            yield connection
            for table in (table for table in metadata.sorted_tables if "seq" in table.c):
                counter = func.pg_get_serial_sequence(table.name, "seq")
                connection.scalar(select(func.setval(counter, func.coalesce(func.max(table.c.seq), 0) + 1, False)))


def started(connection: Connection) -> datetime:
    moment: datetime = connection.info[STARTED]
    return moment.astimezone(now().tzinfo)
