"""Requests to a store that run ahead of need, several at a time."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

REQUESTS_AT_ONCE = 8
# A stream's requests are for a megabyte each, and its window already bounds their memory.
STREAM_REQUESTS_AT_ONCE = 64

Item = TypeVar("Item")
Result = TypeVar("Result")


def run_in_threads(action: Callable[[Item], object], items: Iterable[Item]) -> None:
    """Call `action` on each item, several at a time, to hide the wait for a disk or a store."""
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        list(threads.map(action, items))


def map_ahead(
    function: Callable[[Item], Result], items: Sequence[Item], most: int = REQUESTS_AT_ONCE
) -> Iterator[Result]:
    """Map `function` over `items` on threads, at most `most` ahead of the caller."""
    if len(items) < 2:
        yield from map(function, items)
        return
    started: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(most) as threads:
        for item in items:
            if len(started) == most:
                yield started.popleft().result()
            started.append(threads.submit(function, item))
        while started:
            yield started.popleft().result()
