"""A sample: the files that share a key, as `a/x.jpg` and `a/x.cls` do in WebDataset."""

from __future__ import annotations

from typing import Any, NamedTuple

from readers.inventory.listing import Member


class Sample(NamedTuple):
    """The files that share the key `name`, by feature. The other fields are as in `Member`."""

    name: str
    members: dict[str, Member]
    split: str | None = None
    rows: list[dict[str, Any]] | None = None
    features: dict[str, Any] | None = None

    @property
    def size(self) -> int:
        return sum(member.size for member in self.members.values())

    @property
    def first_file(self) -> str:
        return next(iter(self.members.values())).name


Item = Member | Sample


def split_name(name: str) -> tuple[str, str]:
    """Split a name at the first dot of its last part, into the key and a lower-case extension."""
    folder, slash, file = name.rpartition("/")
    stem, _, extension = file.partition(".")
    return folder + slash + stem, extension.lower()
