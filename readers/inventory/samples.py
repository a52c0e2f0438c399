"""Groups files that share a key into samples, as in WebDataset: `a/x.jpg` and `a/x.cls`."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from readers.errors import DataprepError
from readers.inventory.listing import Member
from readers.wording import counted


class Sample(NamedTuple):
    """The files that share the key `name`, by extension. The other fields are as in `Member`."""

    name: str
    members: dict[str, Member]
    split: str | None = None
    rows: list[dict[str, Any]] | None = None
    features: dict[str, Any] | None = None

    @property
    def size(self) -> int:
        return sum(member.size for member in self.members.values())


Item = Member | Sample


def split_name(name: str) -> tuple[str, str]:
    """Split a name at the first dot of its last part, into the key and a lower-case extension."""
    folder, slash, file = name.rpartition("/")
    stem, _, extension = file.partition(".")
    return folder + slash + stem, extension.lower()


class Grouper:
    """Groups the files of each source in turn, and refuses samples that are split over sources."""

    def __init__(self) -> None:
        self.extensions: set[str] = set()

    def group(self, members: Iterable[Member], source: str) -> list[Sample]:
        """Return a source's samples, ordered by first file. Their files may lie apart."""
        samples = _group(members, source)
        found = {extension for sample in samples for extension in sample.members}
        if found and self.extensions and found.isdisjoint(self.extensions):
            raise DataprepError(
                f"{source} has only {', '.join(sorted(found))} files, and the sources before it "
                f"only {', '.join(sorted(self.extensions))}. Samples don't span sources: put each "
                "one's files in one archive or folder."
            )
        self.extensions |= found
        return samples


def _group(members: Iterable[Member], source: str) -> list[Sample]:
    samples: dict[str, Sample] = {}
    for member in members:
        key, extension = split_name(member.name)
        fields = samples.setdefault(key, Sample(key, {})).members
        if extension in fields:
            raise DataprepError(
                f"{source}: the sample {key!r} has two {extension!r} files. "
                "Rename one, or convert without --group-by-key."
            )
        fields[extension] = member
    shapes = Counter(frozenset(sample.members) for sample in samples.values())
    if len(shapes) > 1:
        usual = max(shapes, key=lambda shape: (shapes[shape], len(shape)))
        odd = next(sample for sample in samples.values() if sample.members.keys() != usual)
        logging.getLogger("dataprep").warning(
            "%s has %s without the usual files (%s). The first is %r, with %s.",
            *(source, counted(len(samples) - shapes[usual], "sample"), ", ".join(sorted(usual))),
            *(odd.name, ", ".join(odd.members)),
        )
    return list(samples.values())
