"""A sample: the files that share a key, as `a/x.jpg` and `a/x.cls` do in WebDataset."""

from __future__ import annotations

from collections.abc import Mapping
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


def file_row(
    item: Item, data: Any, labels: Mapping[str, int], folder_classes: Mapping[str, str]
) -> dict[str, Any]:
    """Build the row of a file or sample from its loaded `data`. `labels` numbers the classes."""
    if isinstance(item, Sample):
        row = data
    else:
        row = {"data": data, "filename": item.name}
        if labels:
            row["label"] = labels.get(folder_classes.get(item.name.rpartition("/")[0], ""))
    if item.features is None:
        return row
    row = row | item.features
    label = row.get("label")
    if isinstance(label, str):
        row["label"] = labels.get(label)
    elif isinstance(label, list):
        row["label"] = [labels.get(one) if isinstance(one, str) else one for one in label]
    return row
