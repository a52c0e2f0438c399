"""The tar byte format: ustar, pax and GNU headers.

Python's `tarfile` ends without an error at a damaged header, at a cut, and after the first of
two joined archives. This parser goes on to the last byte and accounts for every block.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from zlib_ng.zlib_ng import adler32

from readers.errors import DataprepError, corrupt
from readers.io.limits import MAX_TAR_HEADER_BYTES

FILE, HARD_LINK, SYMLINK, FOLDER, SPECIAL = range(5)

# An entry's kind, name, link target, the offset of its data, and its size.
Entry = tuple[int, bytes, bytes, int, int]

_BLOCK = 512
_ZEROS = bytes(_BLOCK)
_KINDS = dict.fromkeys(b"0\x007", FILE) | dict.fromkeys(b"5D", FOLDER)
_KINDS |= {ord("1"): HARD_LINK, ord("2"): SYMLINK}
_LONG_NAME, _LONG_LINK, _SPARSE, _CONTINUED = b"LKSM"
_EXTENSIONS = frozenset(b"xXgLK")
_WITHOUT_DATA = frozenset(b"123456")
# A header's name, size, checksum and type, and the first byte of its name's prefix.
_MAIN_FIELDS = struct.Struct("100s24x12s12x8sB188xB166x")
_REGULAR, _SLASH = b"0/"
_SMALL_FILE_BYTES, _FILES_BEFORE_A_RUN, _RUN_BYTES = 8 << 10, 32, 256 << 10


class FileRun(NamedTuple):
    """Neighbouring regular files, by column. `end` is the offset of the header after them."""

    names: list[bytes]
    offsets: list[int]
    sizes: list[int]
    end: int


def is_header(block: bytes) -> bool:
    """Return True if `block` is 512 bytes with a valid tar header checksum."""
    if len(block) != _BLOCK or block == _ZEROS or (expected := _sum_of(block[148:156])) is None:
        return False
    # Adler-32's low half is one plus the sum of the bytes, and far quicker than sum().
    if (adler32(block) & 0xFFFF) == (expected + 1) % 65521:
        return True
    return sum(memoryview(block).cast("b")) == expected  # Old tars summed signed bytes.


@functools.lru_cache(maxsize=1 << 12)
def _sum_of(checksum: bytes) -> int | None:
    """Return the sum of the bytes of a header with this checksum field, if it holds a number."""
    stated = _parse_number(checksum)
    return None if stated is None else stated + sum(checksum) - 8 * ord(" ")


@functools.lru_cache(maxsize=1 << 13)
def _parse_number(field: bytes) -> int | None:
    """Parse a numeric field of a header, in octal or in GNU's base 256. None if it is neither."""
    if field[:1] == b"\x80":
        return int.from_bytes(field[1:])
    try:
        return int(field.partition(b"\0")[0].strip() or b"0", 8)
    except ValueError:
        return None


def entries(read_at: Callable[[int, int], bytes], path: str) -> Iterator[Entry | FileRun]:
    """Yield every entry of an archive, alone or in a run. `read_at(offset, size)` moves forward.

    An entry is yielded once the block after its data has been read, so its data is complete.
    """
    at = small_files = 0
    extended: dict[bytes, bytes] = {}
    header = read_at(0, _BLOCK)
    while True:
        if not is_header(header):
            if extended or header != _ZEROS:
                raise corrupt(
                    path, at, _describe_bad_header(header, at), is_cut=len(header) < _BLOCK
                )
            at, header = _skip_end_marker(read_at, at, path)
            if not header:
                return
            continue
        flag, start = header[156], at + _BLOCK
        size = _data_size(header, extended, path, at)
        is_small = flag == _REGULAR and size <= _SMALL_FILE_BYTES and not (extended or header[345])
        small_files = small_files + 1 if is_small else 0
        if small_files > _FILES_BEFORE_A_RUN:
            if run := _read_run(read_at(at, _RUN_BYTES), at):
                yield run
                header = read_at(at := run.end, _BLOCK)
                continue
            small_files = 0
        if flag in _EXTENSIONS:
            if size > MAX_TAR_HEADER_BYTES:
                raise corrupt(path, at, f"a header claims {size:,} bytes, over the limit")
            if len(data := read_at(start, size)) < size:
                raise corrupt(path, at, "the archive is cut in this header", is_cut=True)
            extended |= _parse_extension(flag, data, path, at)
            entry = None
        else:
            entry = _parse_entry(header, extended, start, size, path)
            extended = {}
        following = start + -(-size // _BLOCK) * _BLOCK
        header = read_at(following, _BLOCK)
        if len(header) < _BLOCK:
            name = f" {entry[1].decode(errors='replace')!r}" if entry else ""
            problem = f"the archive is cut in or just after this entry{name}"
            raise corrupt(path, at, problem, is_cut=True)
        at = following
        if entry:
            yield entry


def _read_run(window: bytes, offset: int) -> FileRun | None:
    """Parse the plain, sound headers at the start of `window`, which lies at `offset` of the tar.

    Millions of small files come this way. Any other header ends the run, and `entries` judges it.
    """
    names, offsets, sizes = [], [], []
    at, last = 0, len(window) - _BLOCK
    while at <= last:
        header = window[at : at + _BLOCK]
        field, digits, checksum, flag, prefix = _MAIN_FIELDS.unpack(header)
        name, size = field.partition(b"\0")[0], _parse_number(digits)
        if (
            flag != _REGULAR
            or prefix
            or not name
            or name[-1] == _SLASH
            or size is None
            or size < 0
            or (adler32(header) & 0xFFFF) - 1 != _sum_of(checksum)
            or (following := at + _BLOCK + (size + _BLOCK - 1 & -_BLOCK)) > last
        ):
            break
        names.append(name)
        offsets.append(offset + at + _BLOCK)
        sizes.append(size)
        at = following
    return FileRun(names, offsets, sizes, offset + at) if names else None


def _describe_bad_header(header: bytes, at: int) -> str:
    if len(header) < _BLOCK:
        return "the archive is cut here"
    return "the tar header here is damaged" if at else "this is not a tar, or its start is damaged"


def _skip_end_marker(read_at: Callable[[int, int], bytes], at: int, path: str) -> tuple[int, bytes]:
    """Skip zero blocks, and return the offset and header of a joined archive, or no header."""
    marker = at
    while (header := read_at(at := at + _BLOCK, _BLOCK)) == _ZEROS:
        pass
    if not header.strip(b"\0"):
        return at, b""
    if at == marker + _BLOCK:
        raise corrupt(path, marker, "the tar header here is wiped")
    return at, header


def _data_size(header: bytes, extended: dict[bytes, bytes], path: str, at: int) -> int:
    """Return the size of an entry's data, from its pax fields if they give one."""
    flag = header[156]
    if flag in _WITHOUT_DATA:
        return 0
    try:
        extends = b"size" in extended and flag not in _EXTENSIONS
        size = int(extended[b"size"]) if extends else _parse_number(header[124:136])
    except ValueError:
        size = None
    if size is None or not 0 <= size < 1 << 42:
        raise corrupt(path, at, "the entry's size is not a possible one")
    return size


def _parse_extension(flag: int, data: bytes, path: str, at: int) -> dict[bytes, bytes]:
    """Parse a pax header or a GNU long name into the fields that it sets for the next entry."""
    if flag in (_LONG_NAME, _LONG_LINK):
        return {b"path" if flag == _LONG_NAME else b"linkpath": data.partition(b"\0")[0]}
    fields = {}
    start = 0
    while start < len(data) and data[start]:
        digits, space, _ = data[start : start + 20].partition(b" ")
        end = start + int(digits) if space and digits.isdigit() else start
        key, equals, value = data[start + len(digits) + 1 : end].partition(b"=")
        if not equals or end > len(data) or not value.endswith(b"\n"):
            raise corrupt(path, at, "the pax header here is cut or damaged")
        fields[key] = value[:-1]
        start = end
    return {} if flag == ord("g") else fields


def _parse_entry(
    header: bytes, extended: dict[bytes, bytes], start: int, size: int, path: str
) -> Entry:
    flag = header[156]
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        name = header[345:500].partition(b"\0")[0] + b"/" + name
    name = extended.get(b"path") or name
    sparse = b"GNU.sparse.major" in extended or b"GNU.sparse.size" in extended
    if sparse or flag in (_SPARSE, _CONTINUED):
        raise DataprepError(
            f"{path}: at offset {start - _BLOCK}: {name.decode(errors='replace')!r} is a sparse "
            "or multi-volume entry. Unpack the archive with tar and convert the folder."
        )
    kind = _KINDS.get(flag, SPECIAL)
    if kind == FILE:
        return FOLDER if name.endswith(b"/") else FILE, name, b"", start, size
    return kind, name, extended.get(b"linkpath") or header[157:257].partition(b"\0")[0], start, size
