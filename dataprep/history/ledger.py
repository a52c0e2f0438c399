"""The ledger: which inputs a conversion read, and which records each of them became.

A page covers one task. It doesn't store where records lie: a split's records are those of its
pages, end to end. Where a shuffle or `--dedup` moved them, it has each record's hash instead.

The file is the magic, a version, and then frames: a JSON header, and two for each page, which are
its summary and its columns. A frame is a uint64 length and that many bytes of zstd.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import struct
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import cramjam
from zlib_ng import zlib_ng

from dataprep.migrations import upgrade_ledger
from readers.errors import CorruptDataError, check_version
from readers.inventory.contents import FileContent
from readers.inventory.listing import decode_name, encode_name
from readers.io import storage

if TYPE_CHECKING:
    import numpy as np

VERSION = 2
# An input's state. A removed one keeps its number, so that the others keep theirs.
PRESENT, REJECTED, REMOVED, REPLACED = range(4)
# An append leaves these out. A replaced input's records are now those of the input it grew into.
KNOWN = (PRESENT, REPLACED)

_START = struct.Struct("<16sI")
_MAGIC = b"dataprep ledger\n"
_LENGTH = struct.Struct("<Q")


class InputRun(NamedTuple):
    """Neighbouring inputs of one unit.

    start: the number of the first row or record in the unit. Files have names instead.
    digest: that of those rows as they were read.
    """

    unit: str
    inputs: int
    start: int | None = None
    digest: str | None = None


class UnitEntry(NamedTuple):
    """What a conversion saw of a unit. `stamp` and `root` are those of the reader's `Unit`.

    context: a digest of what else decided its records, such as the whole table's types.
    inputs: how many it has, or None if `--limit` hid the rest.
    known: how many of those an append left out, since the dataset had them.
    skipped: what its listing passed over, by reason.
    content: the bytes of a table's file, if they were hashed.
    """

    stamp: str
    context: str
    root: str | None
    inputs: int | None
    known: int
    skipped: dict[str, int]
    content: FileContent | None = None

    @classmethod
    def from_json(cls, stored: list[Any]) -> UnitEntry:
        entry = cls(*stored)
        return entry._replace(content=entry.content and FileContent(*entry.content))


@dataclass
class PageColumns:
    """The bulk of a page. The first five fields have an item for each input, or are empty.

    contexts: a hash of what was joined to the file, such as its annotations.
    first, hashes: for each split ("" if none), each record's first input, and its hash.
    groups: for each split, (first record, records, last input) of those made of several inputs.
    batches: the number of files in each call of a batch hook.
    """

    states: array[int]
    names: list[str]
    digests: array[int]
    stamps: array[int]
    contexts: array[int]
    first: dict[str, array[int]]
    hashes: dict[str, array[int]]
    groups: dict[str, list[tuple[int, int, int]]]
    batches: list[int] = field(default_factory=list)

    def pack(self) -> bytes:
        names = "\0".join(self.names)
        if names.count("\0") >= len(self.names):
            names = "\0".join(name.replace("\0", "\ufffd") for name in self.names)
        columns = [
            json.dumps([list(self.first), self.groups, self.batches]).encode(),
            encode_name(names),
            *(one.tobytes() for one in (self.states, self.digests, self.stamps, self.contexts)),
        ]
        for split, first in self.first.items():
            # Rising numbers compress far better with the bytes of each significance together.
            data = first.tobytes()
            columns += [b"".join(data[i::4] for i in range(4)), bytes(self.hashes.get(split, b""))]
        return _compress(b"".join(map(_frame, columns)))

    @classmethod
    def unpack(cls, packed: bytes | memoryview) -> PageColumns:
        head, names, states, *rest = map(bytes, _frames(_decompress(packed)))
        splits, *grouping = json.loads(head)
        digests, stamps, contexts = (array("Q", column) for column in rest[:3])
        first, hashes = {}, {}
        for split, planes, hashed in zip(splits, rest[3::2], rest[4::2], strict=True):
            data, count = bytearray(len(planes)), len(planes) // 4
            for i in range(4):
                data[i::4] = planes[i * count : (i + 1) * count]
            first[split], hashes[split] = array("I", data), array("Q", hashed)
        listed = decode_name(names).split("\0") if digests else []
        return cls(array("B", states), listed, digests, stamps, contexts, first, hashes, *grouping)


@dataclass(frozen=True)
class Page:
    """One task's inputs and records. `packed` holds its `PageColumns`.

    records: how many it gave to each split.
    grouped: whether some record came of several inputs.
    schema, opaque, narrowed: as in the task's result.
    """

    runs: list[InputRun]
    records: dict[str, int]
    converted: int
    dropped: int
    rejected: int
    grouped: bool
    schema: dict[str, Any] | None
    opaque: bool
    narrowed: list[str]
    packed: bytes | memoryview = field(repr=False)

    @property
    def inputs(self) -> int:
        return sum(run.inputs for run in self.runs)

    @property
    def present(self) -> int:
        return self.converted + self.dropped

    @property
    def has_files(self) -> bool:
        return self.runs[0].start is None

    @functools.cached_property
    def states(self) -> bytes | None:
        """Each input's state, or None if all are present."""
        return None if self.present == self.inputs else self.columns().states.tobytes()

    def columns(self) -> PageColumns:
        return PageColumns.unpack(self.packed)

    def spans(self) -> Iterator[tuple[InputRun, int, int]]:
        """Yield each run, with the numbers in the page at which its inputs start and end."""
        start = 0
        for run in self.runs:
            yield run, start, start + run.inputs
            start += run.inputs

    def to_bytes(self) -> bytes:
        summary = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "packed"}
        return _frame(_compress(json.dumps(summary).encode())) + _frame(self.packed)

    @classmethod
    def from_frames(cls, summary: memoryview, packed: memoryview) -> Page:
        stored = json.loads(_decompress(summary))
        return cls(**stored | {"runs": [InputRun(*run) for run in stored["runs"]]}, packed=packed)

    @classmethod
    def from_bytes(cls, data: bytes) -> Page:
        return cls.from_frames(*_frames(data))

    def with_groups_of(self, inputs: np.ndarray) -> np.ndarray:
        """Widen a mask of inputs to all those that share a record with one of them."""
        import numpy as np

        if not (self.grouped and inputs.any()):
            return inputs
        columns, begins = self.columns(), np.ones(len(inputs), bool)
        for split, groups in columns.groups.items():
            for record, _, last in groups:
                begins[columns.first[split][record] + 1 : last + 1] = False
        group = begins.cumsum()
        return np.isin(group, group[inputs])

    def without(
        self, gone: np.ndarray, stamps: np.ndarray | None, replaced: np.ndarray | None
    ) -> tuple[Page, dict[str, np.ndarray]]:
        """Remove the inputs in the mask `gone`, and the rejected ones, which an update retries.

        Args:
            stamps: New stamps for the page's files.
            replaced: A mask of the inputs among `gone` that an append must still know.

        Returns:
            The new page, and for each split a mask of the old page's records that stay.
        """
        import numpy as np

        columns = self.columns()
        states = np.asarray(columns.states)
        states[gone | (states == REJECTED)] = REMOVED
        if replaced is not None:
            states[replaced] = REPLACED
        pairs = zip(columns.names, states, strict=False)
        columns.names = ["" if state == REMOVED else name for name, state in pairs]
        if stamps is not None:
            columns.stamps = array("Q", stamps.tobytes())
        kept, fruitful = {}, np.zeros(len(states), bool)
        for split, first in columns.first.items():
            stays = kept[split] = ~gone[np.asarray(first)]
            before = np.cumsum(stays) - stays
            groups = [group for group in columns.groups.get(split, ()) if stays[group[0]]]
            for record, _, last in groups:
                fruitful[first[record] : last + 1] = True
            fruitful[np.asarray(first)[stays]] = True
            columns.groups[split] = [(int(before[at]), count, last) for at, count, last in groups]
            columns.first[split] = array("I", np.asarray(first)[stays].tobytes())
            if hashes := columns.hashes[split]:
                columns.hashes[split] = array("Q", np.asarray(hashes)[stays].tobytes())
        records = {split: len(first) for split, first in columns.first.items()}
        present = states == PRESENT
        converted = min(int((fruitful & present).sum()), sum(records.values()))
        dropped = int(present.sum()) - converted
        page = replace(self, records=records, converted=converted, dropped=dropped, rejected=0)
        return replace(page, packed=columns.pack()), kept


@dataclass(frozen=True)
class Ledger:
    """The inputs that one conversion read, and the records that they became.

    recipe, used: its `Recipe.stored`, and the digest of each thing that its hook used.
    scope: a digest of what the user named, and of the files that were joined to the inputs.
    classes: the names behind the source's labels.
    """

    recipe: dict[str, Any]
    used: dict[str, str]
    scope: str
    classes: list[str] | None
    units: dict[str, UnitEntry]
    pages: list[Page] = field(default_factory=list)

    @classmethod
    def read(cls, root: str, conversion: dict[str, Any]) -> Ledger:
        data = memoryview(read_checked(root, conversion))
        path = storage.join(root, conversion["ledger"])
        check_version(path, version := _START.unpack_from(data)[1], VERSION)
        frames = _frames(data[_START.size :])
        header = json.loads(_decompress(next(frames)))
        header["units"] = {name: UnitEntry.from_json(one) for name, one in header["units"].items()}
        pages = []
        schemas: dict[str, Any] = {}
        for pair in zip(frames, frames, strict=True):
            page = Page.from_frames(*pair)
            shared = schemas.setdefault(json.dumps(page.schema), page.schema)
            pages.append(replace(page, schema=shared))
        upgrade_ledger(version, header, [page.runs for page in pages])
        return cls(**header, pages=pages)

    def write(self, path: str, more_pages: Iterable[bytes]) -> int:
        """Write the ledger with `more_pages` after its own, and return the file's CRC-32."""
        header = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "pages"}
        start = _START.pack(_MAGIC, VERSION) + _frame(_compress(json.dumps(header).encode()))
        crc = 0
        with storage.open_write(path) as file:
            for data in itertools.chain([start], map(Page.to_bytes, self.pages), more_pages):
                file.write(data)
                crc = zlib_ng.crc32(data, crc)
        return crc

    @property
    def has_moved_records(self) -> bool:
        """True if the pages find their records by hash, and not by position."""
        return bool(self.recipe["options"]["shuffle"] or self.recipe["options"]["dedup"])

    def entry(self, unit: str) -> UnitEntry:
        """Return a unit's entry, or a blank one if an update removed it and left its runs."""
        return self.units.get(unit) or UnitEntry("", "", None, None, 0, {})

    @functools.cached_property
    def present(self) -> Counter[str]:
        """The number of each unit's inputs that were neither rejected nor removed."""
        counts: Counter[str] = Counter()
        for page in self.pages:
            for run, start, end in page.spans():
                states = page.states
                counts[run.unit] += states.count(PRESENT, start, end) if states else run.inputs
        return counts


def read_checked(root: str, conversion: dict[str, Any]) -> bytes:
    """Read the bytes of a conversion's ledger, and check them against the manifest's CRC-32."""
    path = storage.join(root, conversion["ledger"])
    with contextlib.suppress(*storage.NO_SUCH_FILE):
        if zlib_ng.crc32(data := storage.read_bytes(path)) == conversion.get("ledger_crc32"):
            return data
    raise CorruptDataError(
        f"{path}, the ledger of inputs, is missing or damaged. The records are not affected. "
        "Restore it from a copy, or have --update convert everything again."
    )


def _compress(data: bytes) -> bytes:
    return bytes(cramjam.zstd.compress(data, level=1))


def _decompress(data: bytes | memoryview) -> bytes:
    return bytes(cramjam.zstd.decompress(bytes(data)))


def _frame(data: bytes | memoryview) -> bytes:
    return _LENGTH.pack(len(data)) + data


def _frames(data: bytes | memoryview) -> Iterator[memoryview]:
    rest = memoryview(data)
    while rest:
        end = _LENGTH.size + _LENGTH.unpack_from(rest)[0]
        yield rest[_LENGTH.size : end]
        rest = rest[end:]
