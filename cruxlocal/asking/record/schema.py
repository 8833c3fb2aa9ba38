"""The decision record's schema and migration runner."""

import sqlite3
from pathlib import Path

from cruxlocal.core.errors import InputError
from cruxlocal.core.storage import check_format_version

APPLICATION_ID = int.from_bytes(b"crux")


def _build_append_only_triggers(table: str, conflict_condition: str = "id = NEW.id") -> list[str]:
    """Return SQL for triggers that abort an UPDATE, a DELETE, or an INSERT that meets `conflict_condition`."""
    abort_clause = "BEGIN SELECT RAISE(ABORT, 'the record is append-only'); END"
    return [
        f"CREATE TRIGGER {table}_no_update BEFORE UPDATE ON {table} {abort_clause}",
        f"CREATE TRIGGER {table}_no_delete BEFORE DELETE ON {table} {abort_clause}",
        # INSERT OR REPLACE removes a row without firing the DELETE trigger.
        f"CREATE TRIGGER {table}_no_replace BEFORE INSERT ON {table} "
        f"WHEN EXISTS (SELECT 1 FROM {table} WHERE {conflict_condition}) {abort_clause}",
    ]


# The statements that produce each `user_version`. The base schema is version 2. Never edit a released entry.
MIGRATIONS = {
    2: [
        """CREATE TABLE decisions (
            id INTEGER PRIMARY KEY,
            project TEXT NOT NULL,
            question TEXT NOT NULL,
            wording TEXT NOT NULL,
            choice TEXT NOT NULL,
            passage TEXT NOT NULL,
            context TEXT NOT NULL,
            who TEXT NOT NULL,
            via TEXT NOT NULL,
            why TEXT NOT NULL,
            "when" TEXT NOT NULL,
            expires TEXT NOT NULL,
            source TEXT,
            source_digest TEXT,
            supersedes INTEGER UNIQUE REFERENCES decisions
        )""",
        "CREATE INDEX decisions_by_wording ON decisions (project, wording)",
        *_build_append_only_triggers("decisions", "id = NEW.id OR supersedes = NEW.supersedes"),
        """CREATE TABLE approvals (
            id INTEGER PRIMARY KEY,
            project TEXT NOT NULL,
            action TEXT NOT NULL,
            tool TEXT NOT NULL,
            rules TEXT NOT NULL,
            who TEXT NOT NULL,
            "when" TEXT NOT NULL
        )""",
        *_build_append_only_triggers("approvals"),
    ],
}


def migrate_schema(database: sqlite3.Connection, path: Path) -> None:
    """Apply pending migrations within the caller's transaction.

    Raises InputError if the file has a newer schema version or belongs to another application.
    """
    stored_version, application_id, schema_object_count = database.execute(
        "SELECT user_version, application_id, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_user_version, pragma_application_id"
    ).fetchone()
    is_empty = not (schema_object_count or application_id or stored_version)
    if application_id != APPLICATION_ID and not is_empty:
        raise InputError(
            f"{path} is not a decision record (application_id is {application_id}), and was not modified. "
            "Set CRUXLOCAL_RECORD to another path."
        )
    check_format_version(path, stored_version, max(MIGRATIONS))
    for version, statements in sorted(MIGRATIONS.items()):
        if version > stored_version:
            for statement in statements:
                database.execute(statement)
            database.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            database.execute(f"PRAGMA user_version = {version}")
