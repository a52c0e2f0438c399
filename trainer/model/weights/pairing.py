"""Decides which stored layer belongs to which layer of a model, or stops where that is unclear."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from readers.errors import DataprepError
from trainer.model.layout import LayerEntry

Entries = Sequence[LayerEntry]
Pairs = dict[LayerEntry, LayerEntry]


def pair_layers(ours: Entries, stored: Entries, *, is_same_model: bool) -> Pairs:
    """Return the stored layer for each of `ours` that has one whose weights fit.

    Names decide first, then the inputs that reach a layer, and position last. `is_same_model` says
    that the model is meant to be the stored one. Position is then trusted where the file records
    nothing else, and a layer or an input may have been renamed.
    """
    knows_feeds = bool(_feeds(ours) & _feeds(stored))
    pairs: Pairs = {}

    def unpaired() -> tuple[list[LayerEntry], list[LayerEntry]]:
        taken = set(pairs.values())
        return [one for one in ours if one not in pairs], [o for o in stored if o not in taken]

    for mine, theirs in _groups(_address, ours, stored):
        if mine[0].names and len(mine) == len(theirs) == 1:
            pairs[mine[0]] = theirs[0]
    if knows_feeds:
        for mine, theirs in _groups(lambda one: (_address(one), frozenset(one.feeds)), *unpaired()):
            pairs |= _by_position(mine, theirs)
    for mine, theirs in _groups(_address, *unpaired()):
        if knows_feeds:
            mine, theirs = _sharing_a_feed(mine, theirs), _sharing_a_feed(theirs, mine)
        found = _by_position(mine, theirs)
        if knows_feeds or not is_same_model:
            check_distinct(one for one, other in found.items() if one.shapes == other.shapes)
        pairs |= found
    # A named layer may have moved into a named part of the model, or out of one.
    for mine, theirs in _groups(lambda one: one.steps[-1:], *unpaired()):
        shorter, longer = sorted((mine[0].names, theirs[0].names), key=len)
        if (
            mine[0].is_named
            and len(mine) == len(theirs) == 1
            and longer[-len(shorter) :] == shorter
        ):
            pairs[mine[0]] = theirs[0]
    if is_same_model:
        for (one,), (other,) in _groups(lambda one: one.place, *unpaired()):
            if _unnumbered(one) == _unnumbered(other) or not (one.is_named and other.is_named):
                pairs[one] = other
    pairs = {one: other for one, other in pairs.items() if one.shapes == other.shapes}
    for one, other in pairs.items():
        if one.feeds != other.feeds and set(one.feeds) == set(other.feeds):
            raise DataprepError(
                f"The layer {one} was trained on the inputs {', '.join(other.feeds)} and now gets "
                f"{', '.join(one.feeds)}, so its weights would meet the wrong features. Join the "
                "features in the earlier order or, for --init-from, give the layer a new name."
            )
    return pairs


def check_distinct(entries: Iterable[LayerEntry], *, by_name: bool = False) -> None:
    """Refuse layers that only their position tells apart, though they work on different inputs.

    With `by_name`, layers that have different names are refused too.
    """
    for twins in _group(lambda one: one.shapes, entries).values():
        for one, other in itertools.combinations(twins, 2):
            first, second = set(one.feeds), set(other.feeds)
            if (first - second and second - first) or (by_name and one.names != other.names):
                raise _confusable([one, other])


def _by_position(ours: Entries, stored: Entries) -> Pairs:
    """Pair layers of one kind in their order, among those of each shape if the counts allow."""
    alike = list(_groups(lambda one: one.shapes, ours, stored))
    uneven = [max(both, key=len) for both in alike if len(both[0]) != len(both[1])]
    if not uneven:
        return {one: other for both in alike for one, other in zip(*both, strict=True)}
    if len(ours) != len(stored):
        raise _confusable(uneven[0])
    return dict(zip(ours, stored, strict=True))


def _confusable(twins: Entries) -> DataprepError:
    return DataprepError(
        f"The layers {twins[0]} and {twins[1]} could be confused: they have the same shapes, and "
        "the stored weights don't tell which is which. Give each a `name`, both in this model and "
        "in the one that is stored, or start from a run's model.keras, which records their inputs."
    )


def _address(entry: LayerEntry) -> tuple[str, ...]:
    """Return a layer's steps from its first name on, so that unnamed wrappers don't count."""
    return entry.steps[entry.steps.index(entry.names[0]) :] if entry.names else entry.steps


def _groups(
    key: Callable[[LayerEntry], Hashable], ours: Entries, stored: Entries
) -> Iterator[tuple[list[LayerEntry], list[LayerEntry]]]:
    """Yield our layers and the stored layers of each key that both sides have."""
    theirs = _group(key, stored)
    return ((mine, theirs[value]) for value, mine in _group(key, ours).items() if value in theirs)


def _group(
    key: Callable[[LayerEntry], Hashable], entries: Iterable[LayerEntry]
) -> dict[Hashable, list[LayerEntry]]:
    groups = collections.defaultdict(list)
    for entry in sorted(entries, key=_position):
        groups[key(entry)].append(entry)
    return groups


def _position(entry: LayerEntry) -> list[tuple[str, int]]:
    parts = (re.split(r"_(?=\d+$)", part) for part in entry.place.split("/"))
    return [(name, int(*number)) for name, *number in parts]


def _feeds(entries: Entries) -> set[str]:
    return {feed for entry in entries for feed in entry.feeds}


def _sharing_a_feed(entries: Entries, others: Entries) -> list[LayerEntry]:
    feeds = _feeds(others)
    return [entry for entry in entries if feeds.intersection(entry.feeds)]


def _unnumbered(entry: LayerEntry) -> str:
    return re.sub(r"[\d_]", "", "/".join(entry.steps))
