"""Requests to a store that run ahead of need, several at a time."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

REQUESTS_AT_ONCE = 8
# A stream's requests are for a megabyte each, and its window already bounds their memory.
STREAM_REQUESTS_AT_ONCE = 32

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_ahead(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`map` on threads. It is never more than `REQUESTS_AT_ONCE` results ahead of its caller."""
    if len(items) < 2:
        yield from map(function, items)
        return
    started: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        for item in items:
            if len(started) == REQUESTS_AT_ONCE:
                yield started.popleft().result()
            started.append(threads.submit(function, item))
        while started:
            yield started.popleft().result()
