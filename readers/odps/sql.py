"""Builds our SQL statements, checks those of users, and runs either."""

from __future__ import annotations

import contextlib
import itertools
import logging
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from odps.models import Table

from readers.errors import DataprepError, UsageError
from readers.odps import service as services
from readers.odps.address import Address, Partition
from readers.odps.service import Service

NEW_TYPES = {"odps.sql.type.system.odps2": "true", "odps.sql.decimal.odps2": "true"}
_SCHEMAS = {"odps.sql.allow.namespace.schema": "true", "odps.namespace.schema": "true"}
_LONGEST_POLL_SECONDS = 5
# Quoted text, quoted names and comments: where a semicolon or a keyword means nothing.
_INERT = re.compile(
    r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`|--[^\n]*|/\*.*?\*/""", re.DOTALL
)
_SETTING = re.compile(r"(?:\s|--[^\n]*\n)*set\s+([\w.]+)\s*=\s*([^;]*?)\s*;", re.IGNORECASE)


class Statement(NamedTuple):
    """The text of a SQL statement, its settings, and the project that runs it."""

    text: str
    hints: dict[str, str]
    project: str


class Instance(NamedTuple):
    """One run of a statement. The service keeps its result for about a day."""

    project: str
    id: str


def parse_query(text: str, project: str) -> Statement:
    """Parse a user's query, with any `SET name=value;` before it. Refuse all but one SELECT."""
    hints = {}
    while setting := _SETTING.match(text):
        hints[setting[1]], text = setting[2], text[setting.end() :]
    code = _without_quotes_and_comments(text).strip().removesuffix(";")
    is_query = re.match(r"[\s(]*(select|with)\b", code, re.IGNORECASE)
    if not is_query or re.search(r";|\binsert\s+(into|overwrite)\b", code, re.IGNORECASE):
        raise UsageError(
            f"The reader option query must be one SELECT statement; got {text.strip()!r:.80}."
        )
    return Statement(text.strip(), hints, project)


def _without_quotes_and_comments(text: str) -> str:
    return _INERT.sub(" ", text)


def check_filter(where: str) -> None:
    """Refuse a `where` condition that could reach outside the parentheses we put around it."""
    code = _without_quotes_and_comments(where)
    depths = list(itertools.accumulate({"(": 1, ")": -1}.get(one, 0) for one in code))
    if not code.strip() or min(depths) < 0 or depths[-1] or re.search(r"""[;'"`]|/\*""", code):
        raise UsageError(
            "The reader option where must be one condition, with its quotes and parentheses "
            f"closed, such as \"clicks > 0 AND zone = 'a'\"; got {where!r:.80}."
        )


def select(
    service: Service, names: Sequence[str], conditions: Sequence[str], limit: int | None = None
) -> Statement:
    """Build a SELECT of the columns `names` from the rows that meet all the `conditions`."""
    text = f"SELECT {', '.join(map(quoted, names))} FROM {table_name(service.address)}"
    # The line break ends a comment in the user's filter.
    text += " WHERE " * bool(conditions) + " AND ".join(f"({one}\n)" for one in conditions)
    text += "" if limit is None else f" LIMIT {limit}"
    return statement(service, text, {"odps.sql.allow.fullscan": "true"})


def statement(service: Service, text: str, hints: Mapping[str, str] | None = None) -> Statement:
    """Wrap our own SQL about the service's table with the settings and project that it needs."""
    schemas = _SCHEMAS if service.address.schema else {}
    return Statement(text, {**NEW_TYPES, **schemas, **(hints or {})}, service.client.project)


def table_name(address: Address) -> str:
    return ".".join(map(quoted, filter(None, (address.project, address.schema, address.table))))


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def equalities(partition: Partition, types: Mapping[str, str]) -> list[str]:
    """Return the SQL condition `key = value` for each key of a partition."""
    return [f"{quoted(key)} = {_literal(value, types[key])}" for key, value in partition.items()]


def _literal(value: str, sql_type: str) -> str:
    """Format a partition value as SQL. Integers stay unquoted, or partition pruning would stop."""
    if sql_type.lower().endswith("int") and re.fullmatch(r"-?[0-9]+", value):
        return value
    return "'" + re.sub(r"(['\\])", r"\\\1", value) + "'"


def in_partitions(partitions: Sequence[Partition], types: Mapping[str, str]) -> str:
    """Build a SQL condition that holds in exactly these partitions.

    The key with the most values is tested with IN, because parsers refuse a thousand chained ORs.
    """
    key = max(types, key=lambda key: len({partition[key] for partition in partitions}))
    values: dict[tuple[str, ...], list[str]] = {}
    for partition in partitions:
        others = equalities({k: v for k, v in partition.items() if k != key}, types)
        values.setdefault(tuple(others), []).append(_literal(partition[key], types[key]))
    return " OR ".join(
        " AND ".join([*others, f"{quoted(key)} IN ({', '.join(listed)})"])
        for others, listed in values.items()
    )


def is_delta(service: Service, table: Table) -> bool:
    """Return True for a transactional table with a primary key, which the tunnel doesn't serve."""
    return service.call(
        lambda: bool(table.is_transactional and table.primary_key), str(service.address)
    )


def needs_select(service: Service, table: Table) -> bool:
    """Return True for a view, an external table or a Delta table, which only SQL can read."""
    is_outside = table.type in (table.Type.EXTERNAL_TABLE, table.Type.OBJECT_TABLE)
    return bool(table.is_virtual_view) or is_outside or is_delta(service, table)


def earlier_run(service: Service, sql: Statement, instance_id: str) -> Instance:
    """Return the instance with this ID, after checking that it ran this statement."""
    place = str(service.address)
    text = service.call(
        lambda: service.client.get_instance(instance_id, sql.project).get_sql_query(), place
    )
    if text.rstrip("; \n").split() != sql.text.rstrip("; \n").split():
        raise UsageError(
            f"{place}: instance {instance_id} ran other SQL than this source needs now: "
            f"{' '.join(text.split()):.200} Give the query, filter, partitions, columns and limit "
            "that it ran with, or leave the reader option instance out."
        )
    return Instance(sql.project, instance_id)


def run(service: Service, sql: Statement) -> Instance:
    """Run a statement and wait for its end. Stop it if this process is interrupted."""
    place, unique = str(service.address), uuid.uuid4().hex  # A repeated request runs it once.
    instance = service.call(
        lambda: service.client.run_sql(
            sql.text, project=sql.project, hints=dict(sql.hints), unique_identifier_id=unique
        ),
        place,
    )
    logging.getLogger("dataprep").info("%s: running SQL as instance %s.", place, instance.id)
    try:
        # pyodps's own wait takes Ctrl-C for the end of the statement.
        wait = services.FIRST_WAIT_SECONDS
        while not service.call(lambda: instance.is_terminated(retry=False), place):
            time.sleep(wait := min(wait * 1.5, _LONGEST_POLL_SECONDS))
    except BaseException:
        with contextlib.suppress(DataprepError):
            service.call(instance.stop, place, retries=0)
        raise
    if not service.call(lambda: instance.is_successful(retry=False), place):
        results = service.call(lambda: instance.get_task_results(retry=False), place)
        cause = " ".join(" ".join(results.values()).split()) or "it was cancelled."
        raise DataprepError(f"{place}: the SQL of instance {instance.id} failed: {cause}")
    return Instance(sql.project, instance.id)
