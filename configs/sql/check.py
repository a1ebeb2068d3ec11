"""A grader for text-to-SQL: sqlite runs the reply on the row's table, and what went wrong is the feedback.

The table is in memory. The query may only read it, and is stopped after a fixed number of sqlite's instructions.
"""

import sqlite3
from collections import Counter
from contextlib import closing

FUNCTIONS = {"count", "sum", "total", "avg", "min", "max", "abs", "round", "length", "lower", "upper", "coalesce"}
INSTRUCTIONS, ROWS, BYTES = 100_000, 100, 10_000


def only_reading(action: int, table: str | None, function: str | None, *where: str | None) -> int:
    reads = action in (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ)
    allowed = reads or action == sqlite3.SQLITE_FUNCTION and function in FUNCTIONS
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def result(query: str, setup: str) -> list[tuple]:
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(setup)
        database.set_authorizer(only_reading)
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, BYTES)
        database.set_progress_handler(lambda: True, INSTRUCTIONS)
        return database.execute(query).fetchmany(ROWS)


def sql(completion: str, row: dict) -> dict:
    """Right if the reply gives the rows that the row's own query gives, in any order."""
    expected = result(row["answer"], row["setup"])
    try:
        found = result(completion, row["setup"])
    except (sqlite3.Error, ValueError) as error:
        return {"reward": False, "runs": False, "feedback": f"sqlite: {error}"}
    if Counter(found) != Counter(expected):
        return {"reward": False, "runs": True, "feedback": "The query runs, but its result is wrong."}
    return {"reward": True, "runs": True}
