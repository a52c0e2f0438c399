"""The test server's SQL. SQLite evaluates SELECTs; the few other statements are matched as text."""

import re
import sqlite3

import pyarrow as pa

_NAME = r"`?\w+`?\.`?(\w+)`?(?:\.`?(\w+)`?)?"
_TIMESTAMP = pa.struct({"sec": pa.int64(), "nano": pa.int32()})
_VALUE_TYPES = {int: "bigint", float: "double", bytes: "binary"}


class SqlError(Exception):
    pass


def execute(sql, hints, tables, new_table, stored_type):
    """Return a SELECT's columns, as name -> SQL type, and its rows. None for other statements."""
    if match := re.match(rf"CREATE TABLE IF NOT EXISTS {_NAME}", sql):
        columns, keys = (
            {name: kind.lower() for name, kind in re.findall(r"`(\w+)` (\S+?)(?:, |\n)", part)}
            for part in sql.partition("(")[2].partition("PARTITIONED BY")[::2]
        )
        table = tables.setdefault(_name(match), new_table(columns, keys))
        if not keys and not table.parts:
            table.put("", table.empty())
    elif match := re.match(rf"DROP TABLE IF EXISTS {_NAME}", sql):
        del tables[_name(match)]
    elif match := re.match(rf"INSERT \w+ TABLE {_NAME} (?:PARTITION \((.*?)\) )?(SELECT.*)", sql):
        table, spec = tables[_name(match)], re.sub("[`' ]", "", match[3] or "")
        kept = (
            [] if "OVERWRITE" in sql or spec not in table.parts else table.parts[spec].to_pylist()
        )
        rows = kept + _select(match[4], hints, tables, stored_type)[1].to_pylist()
        by_key = {tuple(row[name] for name in table.primary_key): row for row in rows}
        table.put(spec, pa.Table.from_pylist(list(by_key.values()), table.empty().schema))
    else:
        return _select(sql, hints, tables, stored_type)
    return None


def _name(match):
    return ".".join(filter(None, match.groups()[:2]))


def _select(sql, hints, tables, stored_type):
    if match := re.search(f"FROM {_NAME}", sql):
        if match[2] and hints.get("odps.namespace.schema") != "true":
            raise SqlError("a name has three parts, and schemas are off")
        sql = sql.replace(match[0], f"FROM `{_name(match)}`")
    database, types = sqlite3.connect(":memory:"), {}
    for name, table in tables.items():
        if not re.search(rf"\b{name}\b", sql):
            continue
        if table.keys and "WHERE" not in sql and hints.get("odps.sql.allow.fullscan") != "true":
            raise SqlError(f"{name} is fully scanned")
        types |= (columns := table.columns | table.keys)
        declared = (f"`{n}` {'INT' if kind == 'bigint' else 'BLOB'}" for n, kind in columns.items())
        database.execute(f"CREATE TABLE `{name}` ({', '.join(declared)})")
        for spec, rows in table.parts.items():
            values = [pair.split("=")[1] for pair in spec.split(",") if pair]
            plain = (
                c.cast(pa.int64()) if pa.types.is_timestamp(c.type) else c for c in rows.columns
            )
            database.executemany(
                f"INSERT INTO `{name}` VALUES ({', '.join('?' * len(columns))})",
                ([*row, *values] for row in zip(*(c.to_pylist() for c in plain), strict=True)),
            )
    try:
        cursor = database.execute(sql.replace("\\'", "''"))
        rows = cursor.fetchall()
    except sqlite3.Error as error:
        raise SqlError(error) from None
    finally:
        database.close()
    found = {about[0]: [row[i] for row in rows] for i, about in enumerate(cursor.description)}
    columns = {
        name: types.get(name) or _VALUE_TYPES.get(type(values[0]), "string")
        for name, values in found.items()
    }
    return columns, pa.table({n: pa.array(found[n], stored_type(k)) for n, k in columns.items()})


def with_split_timestamps(rows):
    for index, field in enumerate(rows.schema):
        if field.type == pa.timestamp("ns", "UTC"):
            ticks = rows[index].cast(pa.int64()).to_pylist()
            pairs = [None if one is None else divmod(one, 10**9) for one in ticks]
            rows = rows.set_column(index, field.name, pa.array(pairs, _TIMESTAMP))
    return rows
