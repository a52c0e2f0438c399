"""Parses `odps://project/[schema/]table?partition=...` URLs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from readers.errors import DataprepError, UsageError
from readers.io.sources import source_list
from readers.tables.partitions import PartitionFilter

_URL = re.compile(r"odps://([\w-]*)(?:/(?:(\w+)/)?(\w+))?/?(?:\?(.*))?", re.ASCII | re.DOTALL)
_FORM = "odps://project/[schema/]table[?partition=key=value]"

Partition = dict[str, str]


@dataclass(frozen=True)
class Address:
    """The project, schema and name of a table.

    An empty `project` stands for the one in the environment. A query's address has only a project.
    """

    project: str
    schema: str | None
    table: str

    def __str__(self) -> str:
        return "odps://" + "/".join(filter(None, (self.project, self.schema, self.table)))

    def with_partition(self, partition: Partition) -> str:
        """Return the URL of one partition, or of the table if `partition` is empty."""
        return f"{self}?partition={spec_of(partition)}" if partition else str(self)


def parse_url(url: str, *options: str) -> tuple[Address, dict[str, list[str]]]:
    """Return a URL's address, and the values of `partition` and of `options` after its `?`."""
    match = _URL.fullmatch(url)
    if not match or not (match[3] or "query" in options):
        if "@" in url:
            raise DataprepError(
                "An odps:// URL holds credentials, which would end up in logs. "
                "Set ODPS_ACCESS_ID and ODPS_ACCESS_KEY instead."
            )
        raise DataprepError(f"{url.partition('?')[0]} is not of the form {_FORM}.")
    address = Address(match[1], match[2], match[3] or "")
    query: dict[str, list[str]] = {name: [] for name in ("partition", *options)}
    for item in filter(None, (match[4] or "").split("&")):
        name, _, value = item.partition("=")
        if name not in query:
            raise DataprepError(
                f"{address}: {name!r} has no meaning after the '?'. Write {_FORM}"
                + "".join(f"[&{option}=...]" for option in options)
                + "."
            )
        query[name].append(unquote(value))
    return address, query


@dataclass(frozen=True)
class ReadRequest:
    """What a reader reads: a table's partitions, perhaps filtered by `where`, or a `query`.

    `instance` names an earlier run of the SQL.
    """

    address: Address
    partitions: PartitionFilter
    where: str | None = None
    query: str | None = None
    instance: str | None = None


def parse_source(
    uri: str | Sequence[str], partition: str | Sequence[str], **options: str | None
) -> ReadRequest:
    """Combine URLs and reader options into one source. Each option may be given in either."""
    urls = [parse_url(url, *options) for url in source_list(uri)]
    address, first = urls[0]
    specs = [spec for _, query in urls for spec in query["partition"]]
    for other, query in urls if len(urls) > 1 else ():
        if other != address or not query["partition"] or any(query[o] != first[o] for o in options):
            raise UsageError(
                "Several odps:// sources must be partitions of one table, read in one way. "
                "Convert the others one by one, with --append."
            )
    if specs and partition:
        raise UsageError(f"{address}: give partitions in the URL or as an option, not both.")
    specs += [partition] if isinstance(partition, str) else partition
    for name, value in options.items():
        if len(values := [one for one in (*first[name], value) if one is not None]) > 1:
            raise UsageError(f"{address}: give {name} once, in the URL or as an option.")
        options[name] = values[0] if values else None
    source = ReadRequest(address, PartitionFilter(specs), **options)
    if source.instance is not None and not re.fullmatch(r"[\w-]+", source.instance, re.ASCII):
        raise UsageError(f"{source.instance!r} is not the ID of an instance.")
    if source.query is None and not address.table:
        raise UsageError(f"{address} names no table. Write {_FORM}, or give the option query.")
    if source.query is not None and (address.table or specs or source.where is not None):
        raise UsageError(
            f"{address}: a query names its own tables and rows. "
            f"Give it with just odps://{address.project}, and no partition or where."
        )
    return source


def parse_partition(text: str) -> Partition:
    """Parse the name of one partition, such as `ds=1,region=a`."""
    conditions, *others = PartitionFilter(text).alternatives
    partition = {one.key: one.text for one in conditions if one.test == "=" and one.text}
    if others or len(partition) < len(conditions):
        raise DataprepError(
            f"{text!r} is not a partition. Write key=value[,key=value], each key once."
        )
    return partition


def spec_of(partition: Partition) -> str:
    """Format a partition as `ds=1,region=a`."""
    return ",".join(f"{key}={value}" for key, value in partition.items())
