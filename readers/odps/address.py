"""`odps://project/[schema/]table?partition=...`, and which partitions it selects."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from readers.errors import DataprepError

_URL = re.compile(r"odps://([\w-]*)/(?:(\w+)/)?(\w+)/?(?:\?(.*))?", re.ASCII)
_FORM = "odps://project/[schema/]table[?partition=key=value]"

Partition = dict[str, str]


@dataclass(frozen=True)
class Address:
    """A table. An empty `project` stands for the one in the environment."""

    project: str
    schema: str | None
    table: str

    def __str__(self) -> str:
        return "odps://" + "/".join(filter(None, (self.project, self.schema, self.table)))

    def with_partition(self, partition: Partition) -> str:
        return f"{self}?partition={spec_of(partition)}" if partition else str(self)


def parse_url(url: str, *options: str) -> tuple[Address, dict[str, list[str]]]:
    """The table, and the values of `partition` and of the other `options` in the query."""
    match = _URL.fullmatch(url)
    if not match:
        if "@" in url:
            raise DataprepError(
                "An odps:// URL holds credentials, which would end up in logs. "
                "Set ODPS_ACCESS_ID and ODPS_ACCESS_KEY instead."
            )
        raise DataprepError(f"{url.partition('?')[0]} is not of the form {_FORM}.")
    address = Address(match[1], match[2], match[3])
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


def parse_partition(text: str) -> Partition:
    """`ds=1,region=a`, with commas or slashes, and with or without quotes round the values."""
    partition = {}
    for item in re.split(r"[,/](?=[^,/=]*=)", text):
        key, _, value = item.partition("=")
        key, value = key.strip().lower(), value.strip().strip("'\"")
        if not key or not value or key in partition or re.search("[,=]", value):
            raise DataprepError(
                f"{text!r} is not a partition. Write key=value[,key=value], each key once; "
                "for several partitions, give `partition` again or use a pattern such as ds=2024*."
            )
        partition[key] = value
    return partition


def spec_of(partition: Partition) -> str:
    return ",".join(f"{key}={value}" for key, value in partition.items())


def check_keys(address: Address, partition: Partition, keys: Sequence[str]) -> None:
    for key in partition:
        if key not in keys:
            known = f"Its partition keys are: {', '.join(keys)}." if keys else "It has none."
            raise DataprepError(f"{address} has no partition key {key!r}. {known}")


def selects(wanted: Partition, partition: Mapping[str, str]) -> bool:
    return all(fnmatch.fnmatchcase(partition[key], pattern) for key, pattern in wanted.items())
