"""Paths and URLs as text. Nothing here touches a file."""

from __future__ import annotations

import hashlib
import os
import re
from typing import Any

from readers.errors import DataprepError

_URL = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
_ONE_SLASH = re.compile(r"(file|dbfs|hdfs|s3[an]?|gc?s|oss|az|abfss?|wasbs?|https?):/(?!/)", re.I)
_CHAINED = re.compile(r"[a-z]+::[a-z][a-z0-9+.:-]*://", re.IGNORECASE)
_DATABRICKS_MOUNT = "/dbfs"
# The parameters with which the stores sign a URL. They differ each time, for the same file.
_SIGNING = re.compile(
    r"(x-(amz|goog|oss)-[\w-]+|sig|s[eprtv]|s[pr][rt]|sk[a-z]+|signature|expires|policy"
    r"|(aws|oss|google)access(key)?id|key-pair-id|security-token)=",
    re.IGNORECASE,
)

# The query of each web address, by the name that `normalize` gave that address.
queries: dict[str, str] = {}


def scheme_of(path: str) -> str:
    """Return a URL's scheme, such as "s3", or "" for a local path."""
    return match[1] if (match := _URL.match(path)) else ""


def is_remote(path: str) -> bool:
    return bool(_URL.match(path))


def normalize(path: str | os.PathLike[str]) -> str:
    """Return an absolute local path or a URL with no final slash, as all other functions expect.

    A web address loses its query, which may be a credential, so that no message or manifest can
    show it. The HTTP store puts it back for each request.
    """
    text = _without_hadoop_spelling(os.fspath(path))
    if _CHAINED.match(text):
        layer, _, url = text.rpartition("::")
        raise DataprepError(
            f"fsspec's chained URLs, such as {layer}::, are not supported. Give "
            f"{url.partition('?')[0]} alone; cache_dir keeps a local copy of it."
        )
    if not is_remote(text):
        return os.path.abspath(os.path.expanduser(text))
    if re.match(r"[^/]*//[^/@]*:[^/@]*@", text):
        raise DataprepError(
            "A URL holds a password, which would end up in logs. "
            "Give credentials through the environment or fsspec's configuration."
        )
    if scheme_of(text).lower() in ("http", "https") and "?" in text:
        return _without_query(text)
    return text.rstrip("/")


def _without_hadoop_spelling(text: str) -> str:
    """Respell a URL that has one slash and no host, as Hadoop and Spark write it."""
    if match := re.match(r"file:(//(localhost(?=/))?|(?=/))", text, re.IGNORECASE):
        return text[match.end() :]
    if not (match := _ONE_SLASH.match(text)):
        return text
    scheme, rest = match[1].lower(), text[match.end() :]
    if scheme == "hdfs":
        return f"hdfs:///{rest}"
    if scheme != "dbfs":
        rest = rest.partition("?")[0]
        raise DataprepError(f"{scheme}:/{rest} lacks a slash. Write {scheme}://{rest}.")
    if rest.startswith("Volumes/") and os.path.isdir("/Volumes"):
        return f"/{rest}"
    if not os.path.isdir(_DATABRICKS_MOUNT):
        raise DataprepError(
            f"{text} is read through {_DATABRICKS_MOUNT}, which isn't mounted on this machine. "
            "Give a path under /Volumes, or the URL of the store behind it."
        )
    return f"{_DATABRICKS_MOUNT}/{rest}"


def _without_query(url: str) -> str:
    name, _, query = url.partition("?")
    # Other parameters may choose the file, so two addresses that differ in them get two names.
    if chosen := [pair for pair in query.split("&") if pair and not _SIGNING.match(pair)]:
        tag = hashlib.sha256("&".join(chosen).encode()).hexdigest()[:10]
        name = name.replace("://", f"://query-{tag}@", 1)
    queries[name] = query
    return name


def with_query(name: str) -> str:
    """Return the address to request, for a name that `normalize` gave."""
    if name not in queries:
        return name
    return f"{re.sub(r'://query-[0-9a-f]+@', '://', name, count=1)}?{queries[name]}"


def join(folder: str, *names: str) -> str:
    return "/".join((folder.rstrip("/"), *names))


def root_of(path: str) -> str:
    """Return the bucket or host of a URL, such as s3://bucket, or / for a local path."""
    return "/".join(path.split("/", 3)[:3]) if is_remote(path) else "/"


def parent(path: str) -> str:
    """Return the folder that holds `path`. A root is its own parent."""
    root = root_of(path)
    return max(path.rpartition("/")[0], root, key=len)


def basename(path: str) -> str:
    return path.rpartition("/")[2]


def draft_of(path: str, folder: str | None = None) -> str:
    """Return a new hidden name for a half-written `path`, in `folder` or else beside `path`."""
    return join(folder or parent(path), f".{basename(path)}.{os.urandom(8).hex()}.tmp")


def drafted_name(name: str) -> str | None:
    """Return the name of the file that `draft_of` made this name for, or None if it did not."""
    match = re.fullmatch(r"\.(.+)\.[0-9a-f]{16}\.tmp", name)
    return match[1] if match else None


def natural_key(path: str) -> tuple[list[str | int], str]:
    """Return a sort key that puts part-2 before part-10."""
    runs: list[Any] = re.split("([0-9]+)", path)
    runs[1::2] = map(int, runs[1::2])
    return runs, path


def is_hidden(relative_path: str) -> bool:
    """Return True for a tool's bookkeeping (`_SUCCESS`, `.x.crc`, `_temporary/`), not data."""
    return any(name.startswith((".", "_")) for name in relative_path.split("/"))
