"""Tells what a file is from its name, or from first bytes that the caller has read.

A file's kind is the name of its reader, or a key of `UNREAD` or `UNREAD_ALONE` for a format that we
recognise and don't read.
"""

from __future__ import annotations

import functools
import json
import re
from typing import NamedTuple

from readers.formats.table import FORMATS

ARCHIVES = ("tar", "zip")
TABLES = ("parquet", "orc", "arrow", "csv", "jsonl")


class UnreadFormat(NamedTuple):
    """A format of many records that we don't read: how to recognise it, and what to do instead."""

    suffixes: str
    magic: bytes | None
    remedy: str


_UNPACK = "Unpack it first"
_WITH_PANDAS = "Save its tables as Parquet or CSV first"
UNREAD = {
    "7z": UnreadFormat("7z", rb"7z\xbc\xaf\x27\x1c", f"{_UNPACK}, with 7z x"),
    "rar": UnreadFormat("rar", rb"Rar!\x1a\x07", f"{_UNPACK}, with unrar x"),
    "lz4": UnreadFormat(
        "lz4", rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18", "Decompress it first, with lz4 -d"
    ),
    "Snappy": UnreadFormat("snappy sz", rb"\xff\x06\0\0sNaPpY", "Decompress it first"),
    "Brotli": UnreadFormat("br", None, "Decompress it first, with brotli -d"),
    "LZO": UnreadFormat("lzo", rb"\x89LZO\0", "Decompress it first, with lzop -d"),
    "Unix compress": UnreadFormat("z", rb"\x1f\x9d\x90", "Decompress it first, with gzip -d"),
    "Avro": UnreadFormat("avro", rb"Obj\x01", "Load it with Spark and convert the DataFrame"),
    "Hadoop sequence": UnreadFormat(
        "", rb"SEQ\x06", "Load it with Spark and convert the DataFrame"
    ),
    "spreadsheet": UnreadFormat("xlsx xlsm xlsb xls ods", None, "Save each sheet as CSV first"),
    "HDF5": UnreadFormat("h5 hdf5 hdf", rb"\x89HDF\r\n\x1a\n", _WITH_PANDAS),
    "MXNet RecordIO": UnreadFormat(
        "rec",
        rb"\x0a\x23\xd7\xce",
        "It isn't the RecordIO of ElasticDL: convert the files that it was packed from",
    ),
    "SQLite": UnreadFormat(
        "sqlite sqlite3", rb"SQLite format 3\0", "Read it with the SQLite plugin"
    ),
    "Feather version 1": UnreadFormat("", rb"FEA1", "Save it again with pyarrow.feather first"),
}
# One of these alone is a whole dataset, but a folder of them usually has a sample in each.
UNREAD_ALONE = {
    "NumPy": UnreadFormat("npy npz", rb"\x93NUMPY", _WITH_PANDAS),
    "pickle": UnreadFormat("pkl pickle", None, _WITH_PANDAS),
    "MATLAB": UnreadFormat("mat", rb"MATLAB \d", _WITH_PANDAS),
}

_ALL_UNREAD = UNREAD | UNREAD_ALONE
_COMPRESSED = ("gz", "bz2", "xz", "zst", "zstd")
_SUFFIXES = {
    **dict.fromkeys(("tar", "tgz", "tbz", "tbz2", "txz", "tzst"), "tar"),
    "zip": "zip",
    **dict.fromkeys(("parquet", "parq", "pq"), "parquet"),
    "orc": "orc",
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), "arrow"),
    **dict.fromkeys(("csv", "tsv", "tab", "psv"), "csv"),
    **dict.fromkeys(("jsonl", "ndjson"), "jsonl"),
    **{suffix: kind for kind, row in _ALL_UNREAD.items() for suffix in row.suffixes.split()},
}
# A rotated log has a number or a date after its suffix, as in app.csv.1 or app.jsonl-20240301.
_ROTATED = re.compile(r"(.*)\.(csv|tsv|psv|jsonl|ndjson)[-._]\d[-._:T\d]*", re.IGNORECASE)
_MAGIC = {
    "parquet": rb"PAR1",
    # After "ORC" come a stripe's bytes, which unlike text soon hold a control character.
    "orc": rb"ORC(?s:.{0,16})[\0-\x08]",
    # A file, a stream, or a stream from before Arrow 0.15, which starts with its schema's length.
    "arrow": rb"ARROW1\0\0|\xff{4}(?s:..)\0\0[\x04-\x20]\0\0\0"
    rb"|(?s:...)\0\x10\0{5}\x0a\0[\x0c\x0e]\0\x06\0\x05\0",
    **{kind: row.magic for kind, row in _ALL_UNREAD.items() if row.magic},
}
RECORD_NAME = re.compile(rf"\.({'|'.join(FORMATS)})s?(-\d+-of-\d+)?(\.gz|\.zlib|\.zz|\.zstd?)?$")

# Suffixes of files that usually describe the data rather than being it.
_DOCUMENTS = (
    "txt md markdown rst rtf pdf doc docx html htm json yaml yml xml ini cfg toml py sh ipynb "
    "names lst idx index tfindex pbtxt md5 sha1 sha256 log cache"
)
DOCUMENTS = frozenset(_DOCUMENTS.split())
# Suffixes of formats that hold one picture, sound, film, shape or paper in each file.
_MEDIA = (
    "jpg jpeg jpe jfif jp2 jxl png gif bmp tif tiff webp avif heic heif ppm pgm pbm pnm pfm tga "
    "exr hdr ico svg psd dng cr2 nef arw dcm dicom nii nrrd mha svs fits "
    "wav flac mp3 ogg oga opus m4a aac aif aiff au wma sph amr mid midi "
    "mp4 m4v avi mov mkv webm mpg mpeg wmv flv 3gp ply obj off stl pcd glb las laz pdf"
)
MEDIA = frozenset(_MEDIA.split())
_NOTE = re.compile(
    r"(read_?me|licen[cs]e|notice|copying|copyright|changelog|citation|(md5|sha\d+|check)sums?)"
    r"([-_. ].*)?",
    re.IGNORECASE,
)
_JUNK = re.compile(
    rb"(?:^|/)(?:(?:thumbs\.db(?::encryptable)?|ehthumbs(?:_vista)?\.db|desktop\.ini|icon\r"
    rb"|[^/]*:zone\.identifier|~\$[^/]*)$"
    rb"|(?:__macosx|\$recycle\.bin|system volume information|@eadir)/)"
)
_JUNK_HINTS = (b".db", b".ini", b"\r", b"ier", b"ble")
_JUNK_FOLDER_HINTS = re.compile(rb"\$|@|__M|m V")


def split_suffix(name: str) -> tuple[str, str]:
    """Split a name into its stem and its format's suffix: `a/b.CSV.gz` gives `a/b` and `csv`."""
    stem, dot, suffix = name.rpartition(".")
    if not dot or "/" in suffix:
        return name, ""
    if suffix[-1:].isdigit() and (rotated := _ROTATED.fullmatch(name)):
        stem, suffix = rotated.groups()
    suffix = suffix.lower()
    return split_suffix(stem) if suffix in _COMPRESSED else (stem, suffix)


@functools.lru_cache(maxsize=1024)
def is_plain_suffix(suffix: str) -> bool:
    """Return True for a suffix, such as `jpg`, that marks no document, table, archive or shard."""
    suffix = suffix.lower()
    is_known = suffix in _SUFFIXES or suffix in DOCUMENTS or suffix in (*_COMPRESSED, "zlib", "zz")
    return not is_known and "record" not in suffix


def is_plain(name: str) -> bool:
    """Return True if a file's suffix alone shows that it is an ordinary sample. This is fast."""
    _, dot, suffix = name.rpartition(".")
    if suffix[-1:].isdigit() and _ROTATED.fullmatch(name):
        return False
    return bool(dot) and "/" not in suffix and is_plain_suffix(suffix)


def kind_of_name(name: str) -> str | None:
    """Return the kind that a file's suffix stands for, or None if the suffix tells nothing."""
    suffix = split_suffix(name)[1]
    if "record" in suffix or suffix in ("zlib", "zz"):
        return "dataset" if RECORD_NAME.search(name.lower()) else None
    return _SUFFIXES.get(suffix)


def kind_of_content(head: bytes) -> str | None:
    """Return the binary table format or unread format that begins with `head`, or else None."""
    return next((kind for kind, magic in _MAGIC.items() if re.match(magic, head)), None)


def json_lines_in(head: bytes) -> int:
    """Count the one-line JSON objects that a text begins with: 0, 1, or 2 for two or more."""
    lines = head.removeprefix(b"\xef\xbb\xbf").lstrip().split(b"\n", 1)
    rest = lines[1].lstrip() if len(lines) > 1 else b""
    if not lines[0].startswith(b"{") or rest[:1] not in (b"", b"{"):
        return 0
    try:
        json.loads(lines[0].decode(errors="replace"))
    except (ValueError, RecursionError):
        return 0
    return 2 if rest else 1


def is_note(name: str) -> bool:
    """Return True if a file is named like a README, a licence or a list of checksums."""
    is_text = (suffix := split_suffix(name)[1]) in DOCUMENTS or not suffix
    return is_text and _NOTE.fullmatch(name.rpartition("/")[2]) is not None


def is_document(name: str) -> bool:
    """Return True for a README or the like, and for any file with a suffix in `DOCUMENTS`."""
    return is_note(name) or split_suffix(name)[1] in DOCUMENTS


def is_beside_archives(name: str) -> bool:
    """Return True for a document or table, which among archives is taken to describe them."""
    return is_document(name) or kind_of_name(name) in TABLES


def is_junk(name: bytes) -> bool:
    """Return True for a file that an operating system left behind, such as `Thumbs.db`."""
    may_be = name[-4:].lower().endswith(_JUNK_HINTS) or _JUNK_FOLDER_HINTS.search(name)
    return bool(may_be and _JUNK.search(name.lower()))


def may_hold_junk(names: list[bytes]) -> bool:
    """Return False if it is plain at one look that `is_junk` is false for all these names."""
    joined = b"\0".join([*names, b""])
    lower = joined.lower()
    has_suffix = any(hint + b"\0" in lower for hint in _JUNK_HINTS)
    return has_suffix or _JUNK_FOLDER_HINTS.search(joined) is not None


def unread_problem(name: str, kind: str) -> str:
    """Say why a file of an unread `kind` is refused and what to do, without the final full stop."""
    remedy = _ALL_UNREAD[kind].remedy
    return f"{name} is in a format that dataprep doesn't read: {kind}. {remedy}"
