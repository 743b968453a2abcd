"""Named API keys and browser sessions. Only their hashes are stored."""

import hashlib
import secrets
from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import Connection, bindparam, delete, func, insert, select, true, update

from app.refusals import ConflictError, NotFoundError
from app.schemas import KeyInfo, NewKey, Role
from app.storage.database import Database
from app.storage.tables import keys, now, sessions

FIRST_KEY_NAME = "admin"
SESSION_LIFETIME = timedelta(hours=12)

_BY_KEY = select(keys.c.name, keys.c.role, keys.c.digest).where(keys.c.revoked_at.is_(None))
_FIND_KEY = _BY_KEY.where(keys.c.digest == bindparam("digest"))
_FIND_SESSION = _BY_KEY.join(sessions, sessions.c.key_digest == keys.c.digest).where(
    sessions.c.digest == bindparam("digest"), sessions.c.expires_at > bindparam("now")
)


@dataclass(frozen=True)
class Caller:
    name: str
    role: Role
    key_digest: str


def digest(secret: str) -> str:
    """Secrets are long and random, so a slow password hash would add only latency."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _new_secret() -> str:
    return f"fl_{secrets.token_urlsafe(32)}"


class Keyring:
    def __init__(self, database: Database) -> None:
        self._database = database

    def set_first_key(self, secret: str) -> None:
        """A new value replaces the old one. A revoked value stays revoked."""
        with self._database.write() as connection:
            if not connection.scalar(select(keys.c.name).where(keys.c.digest == digest(secret))):
                # Kept as revoked, so that it cannot come back from the settings of a replica that lags.
                stays_revoked = true() if self._database.is_shared else keys.c.revoked_at.is_not(None)
                ended = {"name": f"{FIRST_KEY_NAME} (until {now():%Y-%m-%d %H:%M:%S.%f})", "revoked_at": now()}
                connection.execute(update(keys).where(keys.c.name == FIRST_KEY_NAME, stays_revoked).values(ended))
                connection.execute(delete(keys).where(keys.c.name == FIRST_KEY_NAME))
                _add(connection, FIRST_KEY_NAME, "admin", secret)

    def make_first_key(self) -> str | None:
        """Only on the first start, when there is no key at all."""
        with self._database.write() as connection:
            if connection.scalar(select(func.count()).select_from(keys)):
                return None
            return _add(connection, FIRST_KEY_NAME, "admin", _new_secret())

    def create(self, name: str, role: Role) -> NewKey:
        with self._database.write() as connection:
            if connection.scalar(select(keys.c.name).where(func.lower(keys.c.name) == func.lower(name))):
                raise ConflictError(f"A key named '{name}' exists or once did, and the log needs names to differ.")
            return NewKey(name=name, role=role, key=_add(connection, name, role, _new_secret()))

    def revoke(self, name: str) -> None:
        revoked_at = func.coalesce(keys.c.revoked_at, bindparam("now", now(), type_=keys.c.revoked_at.type))
        with self._database.write() as connection:
            if not connection.execute(update(keys).where(keys.c.name == name).values(revoked_at=revoked_at)).rowcount:
                raise NotFoundError(f"No key is named '{name}'.")

    def list(self) -> list[KeyInfo]:
        with self._database.read() as connection:
            rows = connection.execute(select(keys).order_by(keys.c.created_at)).mappings()
            return [KeyInfo.model_validate(row) for row in rows]

    def caller_for_key(self, key: str) -> Caller | None:
        with self._database.read() as connection:
            row = connection.execute(_FIND_KEY, {"digest": digest(key)}).first()
        return Caller(*row) if row else None

    def caller_for_session(self, token: str) -> Caller | None:
        with self._database.read() as connection:
            row = connection.execute(_FIND_SESSION, {"digest": digest(token), "now": now()}).first()
        return Caller(*row) if row else None

    def open_session(self, name: str) -> str:
        """A session ends with its key: revoking or replacing the key signs the browser out."""
        token = _new_secret()
        key_digest = select(keys.c.digest).where(keys.c.name == name).scalar_subquery()
        with self._database.write() as connection:
            connection.execute(delete(sessions).where(sessions.c.expires_at < now()))
            connection.execute(
                insert(sessions).values(
                    digest=digest(token), key_digest=key_digest, expires_at=now() + SESSION_LIFETIME
                )
            )
        return token

    def close_session(self, token: str) -> None:
        with self._database.write() as connection:
            connection.execute(delete(sessions).where(sessions.c.digest == digest(token)))


def _add(connection: Connection, name: str, role: Role, secret: str) -> str:
    connection.execute(insert(keys).values(name=name, role=role, digest=digest(secret), created_at=now()))
    return secret
