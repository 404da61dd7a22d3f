"""The job log's database: SQLite in WAL mode, shared by the node's threads and the command line."""

import sqlite3
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from sqlalchemy import URL, Connection, create_engine, event, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from contournode.errors import ContournodeError
from contournode.storage.search import folded, spellings
from contournode.storage.tallies import recount

SCHEMA_REVISION = "0008"  # the newest migration, named here so that reading the log need not import Alembic


class JobLogError(ContournodeError):
    """The database is damaged, unwritable, or of another version."""


class JobLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._engine = create_engine(
            URL.create("sqlite", database=str(path)),
            connect_args={"timeout": 30, "isolation_level": None},
            hide_parameters=True,
            max_overflow=-1,
        )
        event.listen(self._engine, "connect", _configure)
        weakref.finalize(self, self._engine.dispose)  # at the latest on exit, so that SQLite removes its side files
        self._turn = threading.Lock()  # threads queue here, because SQLite's own wait is a sleep and a retry

    @classmethod
    def upgraded(cls, path: Path) -> Self:
        """Create the log or bring it up to date. Only the node that holds the data folder may."""
        path.touch(mode=0o600)  # SQLite gives its side files the same mode
        log = cls(path)
        # SQLite changes a table by making it anew, which it refuses while other tables' keys are enforced.
        with log._transaction("PRAGMA foreign_keys = OFF", "BEGIN IMMEDIATE") as session:
            if _revision(session) != SCHEMA_REVISION:
                _migrate(session.connection(), path)
                recount(session.connection())
            session.commit()
        log._engine.dispose()  # so that every later connection enforces them
        return log

    @classmethod
    def existing(cls, path: Path) -> Self | None:
        """Open the log beside a node that may be running. None when no node has made one yet."""
        if not path.exists():
            return None
        log = cls(path)
        with log.read() as session:
            revision = _revision(session)
        if revision not in (None, SCHEMA_REVISION):
            raise JobLogError(f"{path} belongs to another version of contournode; start `contournode serve` first.")
        return log if revision else None

    @contextmanager
    def read(self) -> Iterator[Session]:
        """A consistent view that blocks no one."""
        with self._transaction("BEGIN") as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """The only writer from its first read to its durable commit, so a check and its change cannot be parted."""
        with self._turn, self._transaction("BEGIN IMMEDIATE") as session:
            yield session
            session.commit()

    def vacuum(self) -> None:
        """Leave no trace of erased values in the file's free space or in the write-ahead log. Writers wait."""
        with self._turn, self._transaction("VACUUM") as session:
            if session.connection().exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one()[0]:
                raise JobLogError(f"Another program keeps {self._path} open in a transaction; close it.")

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _transaction(self, *statements: str) -> Iterator[Session]:
        try:
            with Session(self._engine, expire_on_commit=False) as session:
                for statement in statements:
                    session.connection().exec_driver_sql(statement)
                yield session
        except DBAPIError as error:
            raise JobLogError(
                f"Cannot use the job log {self._path} ({error.orig}); check the disk and the file's owner."
            ) from error


def _configure(connection: sqlite3.Connection, _record: object) -> None:
    for setting in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {setting}")
    for function in (folded, spellings):
        connection.create_function(function.__name__, 1, function, deterministic=True)


def _revision(session: Session) -> str | None:
    if session.scalar(text("SELECT 1 FROM sqlite_master WHERE name = 'alembic_version'")) is None:
        return None
    return str(session.scalar(text("SELECT version_num FROM alembic_version")))


def _migrate(connection: Connection, path: Path) -> None:
    from alembic import command, config, util

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", "contournode.storage:migrations")
    try:
        command.upgrade(settings, "head")
    except util.CommandError:
        raise JobLogError(f"{path} was written by a newer contournode; install that version again.") from None
