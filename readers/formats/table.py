"""The table of shard formats. A new format is one module beside this one, and one row here."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, BinaryIO

from readers.formats import recordio, tfrecord
from readers.formats.blocks import Block, BlockWriter, Frames

if TYPE_CHECKING:
    from readers.io.compressed import DeflatedFile


@dataclass(frozen=True, kw_only=True)
class ShardFormat:
    """A format of shards, with the functions that write and read it.

    Attributes:
        compressions: The compressions that it can be written with. The first is the default.
        stream_suffixes: The compressions that wrap the whole file, each with its file name suffix.
        writer: Creates a writer from a path and the keyword `compression`.
        recognizes: Tells whether a file that begins with the given bytes has this format.
        scan: Finds the blocks of a file that has no index. For a file that is compressed whole, it
            also returns the inflated stream.
        locate: Finds the records in a stored block.
        locate_deflated: Does the same for a file with one of the `stream_suffixes` compressions.
    """

    name: str
    compressions: tuple[str, ...]
    stream_suffixes: Mapping[str, str] = field(default_factory=dict)
    writer: Callable[..., BlockWriter]
    recognizes: Callable[[bytes], bool]
    scan: Callable[[BinaryIO, int, str], tuple[list[Block], DeflatedFile | None]]
    locate: Callable[..., Frames]
    locate_deflated: Callable[..., Frames] | None = None

    def suffix(self, compression: str) -> str:
        """Return the file name suffix of a shard with this compression, such as `.tfrecord.gz`."""
        return f".{self.name}{self.stream_suffixes.get(compression, '')}"


FORMATS = {
    format.name: format
    for format in (
        ShardFormat(
            name="recordio",
            compressions=recordio.COMPRESSIONS,
            writer=recordio.RecordIOWriter,
            recognizes=recordio.recognizes,
            scan=recordio.scan,
            locate=recordio.locate,
        ),
        ShardFormat(
            name="tfrecord",
            compressions=tfrecord.COMPRESSIONS,
            stream_suffixes={"gzip": ".gz", "zlib": ".zlib"},
            writer=tfrecord.TFRecordWriter,
            recognizes=tfrecord.recognizes,
            scan=tfrecord.scan,
            locate=tfrecord.locate,
            locate_deflated=tfrecord.locate_deflated,
        ),
    )
}
DEFAULT_FORMAT = next(iter(FORMATS))


def format_of(head: bytes) -> str | None:
    """Return the name of the format of a file that begins with `head`, or None if it has none."""
    # A TFRecord's first length may spell RecordIO's magic number, so the later rows go first.
    return next((name for name in reversed(FORMATS) if FORMATS[name].recognizes(head)), None)
