"""Running totals that SQLite keeps as rows change, so that monitoring need not count the whole job log."""

from sqlalchemy import Connection

_SECONDS = "(SELECT total(value) FROM json_each(new.stage_seconds))"
# What a new row adds to which tally, by table.
_ADDS = {
    "jobs": {"new.state": "1"},
    "job_events": {"'failures'": "new.state = 'failed'"},
    "results": {
        "'results'": "1",
        "'flagged_results'": "json_array_length(new.flags) > 0",
        "'contouring_seconds'": _SECONDS,
    },
}


def _add(name: str, amount: str) -> str:
    return f"INSERT INTO tallies VALUES ({name}, {amount}) ON CONFLICT (name) DO UPDATE SET value = value + ({amount});"


def recount(connection: Connection) -> None:
    """Call after any migration: one that makes a table anew drops its triggers."""
    run = connection.exec_driver_sql
    run("DELETE FROM tallies")
    for table, adds in _ADDS.items():
        for name, amount in adds.items():
            run(f"INSERT INTO tallies SELECT {name}, total({amount}) FROM {table} AS new GROUP BY 1")
        body = " ".join(_add(*each) for each in adds.items())
        run(f"CREATE TRIGGER IF NOT EXISTS tally_{table} AFTER INSERT ON {table} BEGIN {body} END")
    moved = f"{_add('old.state', '-1')} {_add('new.state', '1')}"
    run(f"CREATE TRIGGER IF NOT EXISTS tally_states AFTER UPDATE OF state ON jobs BEGIN {moved} END")
