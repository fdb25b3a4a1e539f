"""Opening the state database: its schema, and the refusals that destroy nothing."""

import hashlib
import os
import sqlite3
from pathlib import Path

import aiosqlite
import msgspec

from asynccontainer.errors import Error
from asynccontainer.linux.process import boot_id

_APPLICATION_ID = 0x61636E74
# Entry N takes a database from format N to N + 1. One that has been released never changes.
_MIGRATIONS = (
    """
    CREATE TABLE containers (key TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
    CREATE TABLE isolators (key TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
    CREATE TABLE ledger (key TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
    CREATE TABLE origin (value BLOB NOT NULL);
    """,
)
VERSION = len(_MIGRATIONS)


class Origin(msgspec.Struct):
    """The host that the directory was made on."""

    token: str
    machine: str
    hostname: str
    boot: str

    def is_same_host(self, other: "Origin") -> bool:
        """Whether both are one host, judged by the best evidence that both have."""
        if self.boot == other.boot:
            return True
        if self.machine and other.machine:
            return self.machine == other.machine
        return self.hostname == other.hostname


def damaged(path: Path, cause: object) -> Error:
    """The error for a database that cannot be used."""
    return Error(
        f"{path} is damaged ({cause}); nothing was changed\n"
        "Restore it from a backup, or give --state-dir a new directory."
    )


async def open_database(path: Path) -> tuple[aiosqlite.Connection, str]:
    """The connection, and the engine's id."""
    is_new = not path.exists() or not path.stat().st_size
    # Starting afresh would take every running container for an orphan.
    if is_new and any(path.parent.glob("containers/*")):
        raise damaged(path, "it is empty or missing, though there are containers beside it")
    os.close(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600))
    connection = await aiosqlite.connect(path, isolation_level=None, timeout=1)
    try:
        token = await _check_and_migrate(connection, path)
    except BaseException as error:
        await connection.close()
        if isinstance(error, sqlite3.OperationalError) and error.sqlite_errorname != "SQLITE_ERROR":
            raise Error(f"cannot open {path}: {error}") from None
        if isinstance(error, sqlite3.Error | msgspec.MsgspecError | UnicodeError):
            raise damaged(path, error) from None
        raise
    # With the inode, a copy of the directory cannot take the original's cgroups for its orphans.
    seed = f"{token} {path.parent.stat().st_ino}"
    return connection, hashlib.sha256(seed.encode()).hexdigest()[:12]


async def _check_and_migrate(connection: aiosqlite.Connection, path: Path) -> str:
    async def ask(query: str) -> object:
        return next((row[0] for row in await connection.execute_fetchall(query)), None)

    # Exclusive mode needs no shared-memory file, which a full disk could not hold.
    await ask("PRAGMA locking_mode = EXCLUSIVE")
    version = await ask("PRAGMA user_version")
    assert isinstance(version, int)
    if await ask("PRAGMA application_id") != _APPLICATION_ID and (
        version or await ask("SELECT count(*) FROM sqlite_master")
    ):
        raise damaged(path, "it is another program's database")
    if version > VERSION:
        raise Error(
            f"{path} has format {version}, from a later release; this one reads up to {VERSION}\n"
            "Upgrade asynccontainer, or give --state-dir another directory."
        )
    if (verdict := await ask("PRAGMA quick_check(1)")) != "ok":
        raise damaged(path, " ".join(str(verdict).split()))

    here = Origin(os.urandom(8).hex(), _machine_id(), os.uname().nodename, boot_id())
    last = here
    if version:
        stored = await ask("SELECT CAST(value AS BLOB) FROM origin")
        last = msgspec.json.decode(stored if isinstance(stored, bytes) else b"", type=Origin)
    if not last.is_same_host(here):
        raise Error(
            f"{path} belongs to the host {last.hostname!r}, whose containers this one cannot see\n"
            "Give each host a --state-dir of its own."
        )

    await ask("PRAGMA journal_mode = WAL")
    await ask("PRAGMA synchronous = FULL")
    await ask("PRAGMA wal_autocheckpoint = 128")
    for number in range(version, VERSION):
        first = (
            "" if number else f"INSERT INTO origin VALUES (x'{msgspec.json.encode(here).hex()}');"
        )
        await connection.executescript(
            f"BEGIN; {_MIGRATIONS[number]} {first} PRAGMA application_id = {_APPLICATION_ID};"
            f"PRAGMA user_version = {number + 1}; COMMIT;"
        )
    return last.token


def _machine_id() -> str:
    try:
        # Hashed, as its manual asks: the id itself is confidential.
        text = Path("/etc/machine-id").read_bytes().strip()
    except OSError:
        return ""
    return hashlib.sha256(b"asynccontainer" + text).hexdigest()[:32] if len(text) == 32 else ""
