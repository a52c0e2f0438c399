"""The URLs that name a Spark master or a Spark Connect server."""

from __future__ import annotations


def is_server(master: str | None) -> bool:
    """Return True for the URL of a Spark Connect server."""
    return (master or "").startswith("sc://")


def without_parameters(master: str) -> str:
    """Cut off the parameters of a Spark Connect URL, which may hold a token."""
    return master.partition(";")[0].rstrip("/")
