"""One numbering of the classes: from `--classes`, and for datasets that number theirs apart."""

from __future__ import annotations

import codecs
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from dataprep.conversion.tasks.labels import LABEL
from readers.datasets.dataset import DatasetReader
from readers.datasets.versions import parse_version
from readers.errors import DataprepError, UsageError
from readers.examples.framing import entry_start, varint
from readers.examples.record import FIRST, decode_record, walk
from readers.files.classes import check_case
from readers.io import storage
from readers.options import parse_list
from readers.wording import clean_name, counted

if TYPE_CHECKING:
    import pyarrow as pa

_KEY = b"\x0a" + varint(len(LABEL)) + LABEL.encode()

_MAX_FILE_BYTES = 256 << 20


def read_classes(given: str | os.PathLike[str] | Iterable[str]) -> tuple[str, ...]:
    """Read the class names for `--classes` from a dataset, a text file or a list."""
    if isinstance(given, str | os.PathLike):
        path = storage.normalize(given)
        if parse_version(path) or storage.is_folder(path):
            names = _names_of_dataset(path)
        elif storage.is_file(path):
            names = _names_in_file(path)
        elif isinstance(given, str) and "," in given:
            names = list(filter(None, parse_list(given)))
        else:
            raise UsageError(
                f"--classes: there is no dataset or file {path}. A list has commas: cat,dog."
            )
    else:
        names = list(given)
    if not names or not all(isinstance(name, str) and name for name in names):
        raise UsageError(f"--classes must give one or more names; got {names!r:.200}.")
    names = list(map(clean_name, names))
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise UsageError(f"--classes has {name!r} {count} times. Give each class its own name.")
    return tuple(map(str, names))


def _names_of_dataset(folder: str) -> list[str]:
    if not (names := DatasetReader(folder).metadata.class_names):
        raise UsageError(
            f"--classes: {folder} is no dataset with class names. Name one that was converted "
            "from class folders, or a text file with a name on each line."
        )
    return names


def _names_in_file(path: str) -> list[str]:
    """Read a file that has a name on each line, a JSON list, or one line with commas."""
    try:
        if storage.info(path).size > _MAX_FILE_BYTES:
            raise ValueError("it is too large")
        data = storage.read_bytes(path)
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
        if path.lower().endswith(".json"):
            if not isinstance(names := json.loads(text), list):
                raise ValueError("it is not a JSON list")
            return names
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"--classes can't use {path}: {error}. Give UTF-8 text with a name on each line, "
            "or a dataset's folder."
        ) from None
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return list(filter(None, parse_list(lines[0]))) if len(lines) == 1 else lines


def merge_classes(found: Iterable[str], known: Sequence[str], *, fixed: bool) -> list[str]:
    """Return the `known` names and then the new ones in `found`. Refuse new ones if `fixed`."""
    names = list(dict.fromkeys(map(clean_name, [*known, *found])))
    if fixed and (others := names[len(known) :]):
        shown = ", ".join(map(repr, others[:5])) + (", ..." if others[5:] else "")
        raise DataprepError(
            f"The source has {counted(len(others), 'class', 'classes')} that --classes lacks: "
            f"{shown}. Add to the end of the list, which keeps the other numbers."
        )
    return names


class Renumbering:
    """A function of a shard's name and a batch of its records, which renumbers their labels.

    Args:
        numbers: For each shard that needs renumbering, the new number of each of its classes.
    """

    def __init__(self, numbers: Mapping[str, Sequence[int]]) -> None:
        self._numbers = numbers

    def __call__(self, shard: str, records: pa.Array) -> pa.Array:
        import pyarrow as pa

        if (numbers := self._numbers.get(shard)) is None:
            return records
        entries: dict[bytes, bytes] = {}
        try:
            changed = [_renumbered(record, numbers, entries) for record in records.to_pylist()]
        except DataprepError as error:
            raise DataprepError(f"{shard}: the labels can't be renumbered. {error}") from None
        return pa.array(changed, pa.large_binary())


def unify_classes(
    reader: DatasetReader, known: Sequence[str] = (), *, fixed: bool = False
) -> Renumbering | None:
    """Set the reader's class names to the `known` ones followed, unless `fixed`, by its own.

    Returns:
        The function that gives the records those numbers, or None if they have them already.
    """
    shards = {path: tuple(own or ()) for path, own in reader.shard_classes().items()}
    numberings = list(dict.fromkeys(shards.values()))
    if not (fixed or any(numberings)):
        return None
    names = merge_classes((name for own in numberings for name in own), known, fixed=fixed)
    check_case(names, ([*map(clean_name, own)] for own in (known, *numberings)))
    reader.class_names = names
    if () in numberings and len(numberings) > 1:
        unnamed = next(path for path, own in shards.items() if not own)
        raise DataprepError(
            f"{unnamed} has no class names, and the other datasets do, so its labels can't be "
            "matched to theirs. Name them first: convert its dataset alone, with --classes."
        )
    place = {name: number for number, name in enumerate(names)}
    changed = {
        own: [place[clean_name(name)] for name in own]
        for own in numberings
        if list(own) != names[: len(own)]
    }
    for root, manifest in reader.manifests.items():
        if tuple(manifest.class_names or ()) in changed and manifest.shards:
            feature = (manifest.schema or {}).get(LABEL)
            if feature is None or feature.kind != "int64" or feature.dtype == "bool":
                raise DataprepError(
                    f"{root} numbers its classes differently, and has no integer feature "
                    f"{LABEL!r} to renumber. Convert its source again with the same classes."
                )
            if feature.dtype in ("int8", "uint8") and len(names) > 127:
                raise DataprepError(
                    f"{root} has labels of {feature.dtype}, too narrow for {len(names)} classes. "
                    "Widen them in a hook first."
                )
    numbers = {path: changed[own] for path, own in shards.items() if own in changed}
    return Renumbering(numbers) if numbers else None


def _renumbered(record: bytes, numbers: Sequence[int], entries: dict[bytes, bytes]) -> bytes:
    """Replace a record's label and keep its other bytes. `entries` caches the replacements."""
    fields, at = [], 0
    for tag, start, end in walk(record, 0, len(record)):
        field, at = record[at:end], end
        if tag == FIRST:
            features = b"".join(_entries(record, start, end, numbers, entries))
            field = b"\x0a" + varint(len(features)) + features
        fields.append(field)
    return b"".join(fields)


def _entries(
    record: bytes, start: int, end: int, numbers: Sequence[int], known: dict[bytes, bytes]
) -> Iterator[bytes]:
    for _, first, last in walk(record, start, end):
        entry, start = record[start:last], last
        if record.startswith(_KEY, first) or entry.endswith(_KEY):  # A key may follow its value.
            if entry not in known:
                known[entry] = _new_entry(entry, numbers)
            entry = known[entry]
        yield entry


def _new_entry(entry: bytes, numbers: Sequence[int]) -> bytes:
    labels = decode_record(b"\x0a" + varint(len(entry)) + entry).get(LABEL)
    if not labels:
        return entry
    for label in labels:
        if not isinstance(label, int) or label >= len(numbers):
            raise DataprepError(
                f"The label {label!r:.80} numbers none of its {len(numbers)} classes."
            )
    # A negative label is the usual mark of a record that has no class.
    payload = b"".join(varint(numbers[n] if n >= 0 else n % 2**64) for n in labels)
    return entry_start(LABEL, "int64", len(payload), True) + payload
