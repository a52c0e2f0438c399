"""Reads one annotation file, a table or COCO's JSON, and turns its rows into features."""

from __future__ import annotations

import collections
import json
import pkgutil
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, NamedTuple

import pyarrow as pa

from readers.base import check_reader_options
from readers.errors import DataprepError
from readers.files.annotations.files import AnnotationFiles
from readers.inventory import kinds
from readers.inventory.stored import StoredFile
from readers.io import storage
from readers.tables import TABLE_READERS
from readers.tables.base import check_columns
from readers.tables.files import FileTableReader
from readers.wording import clean_name

Row = dict[str, Any]

_OWN_FEATURES = ("data", "filename", "__key__")
_HEAD_BYTES = 64 << 10
_COCO_IMAGE = {"image_id": pa.int64(), "width": pa.int64(), "height": pa.int64()}
_COCO_OBJECT = {
    "segment_id": pa.int64(),
    "bbox": pa.list_(pa.float64()),
    "category_id": pa.int64(),
    "area": pa.float64(),
    "iscrowd": pa.int64(),
    "keypoints": pa.list_(pa.float64()),
    "caption": pa.string(),
    "segmentation": pa.string(),
}


class SourceNames(NamedTuple):
    """What a source's files are called, by which the columns of a table are recognised.

    Attributes:
        whole: The files' names without their folders.
        partial: Those names and every other that may stand for a file, such as its stem.
        classes: The classes that the folders give.
    """

    whole: Collection[str]
    partial: Collection[str]
    classes: set[str]

    def has(self, name: object) -> bool:
        return _base_name(name) in self.partial


class Sheet(ABC):
    """The contents of one annotation file.

    Attributes:
        rows: The rows of each file, by the file's name as the annotations spell it.
        class_names: The values of a text label, in the order of their numbers.
    """

    rows: dict[str, list[Row]]
    class_names: list[str]

    @property
    def has_lists(self) -> bool:
        """Whether some file has more than one row."""
        return any(len(rows) > 1 for rows in self.rows.values())

    @abstractmethod
    def types(self, as_lists: bool) -> dict[str, pa.DataType]:
        """Return each feature's type, with `label` as numbers. `as_lists` is as in `features`."""

    @abstractmethod
    def features(self, key: str, as_lists: bool) -> Row:
        """Return the features of the file `key`. With `as_lists`, each has a value for each row."""


def read_sheet(file: StoredFile, wanted: AnnotationFiles, names: SourceNames) -> Sheet:
    """Read an annotation file as COCO or as transcripts if it is one of those, or as a table."""
    kind = kinds.kind_of_name(file.path)
    suffix = kinds.split_suffix(file.path)[1]
    if suffix == "json":
        with file.open_inflated() as stream:
            text = stream.read()
        try:
            document = json.loads(text)
        except (ValueError, RecursionError):  # The JSON Lines reader says what is wrong, and where.
            document = None
        if isinstance(document, dict) and isinstance(document.get("images"), list):
            return _CocoSheet(file.path, document)
        kind = "jsonl"
    elif kind in kinds.UNREAD:
        raise DataprepError(f"{kinds.unread_problem(file.path, kind)}.")
    name = kind if kind in TABLE_READERS else "csv"
    options = wanted.options
    if name == "csv" and options.keys() <= {"encoding", "quote"}:
        with file.open_inflated() as stream:
            head = stream.read(_HEAD_BYTES).decode(errors="replace").lstrip("\ufeff \r\n")
        # A first line that starts with the name of a file is no header.
        if (first := re.match(r"([^\t,;|\n]+)([\t,;|])", head)) and names.has(first[1]):
            options = {"header": False, "delimiter": first[2], **options}
        elif suffix == "txt" and _are_transcripts(head, names):
            name = "lines"
    rows = _read_table(file, name, options)
    if name == "lines":
        pairs = [[*line.split(None, 1), ""] for line in rows["text"].to_pylist() if line.strip()]
        rows = pa.table({"file": [p[0] for p in pairs], "text": [p[1] for p in pairs]})
    label = wanted.label or next((c for c in rows.schema.names if c.lower() == "label"), None)
    if label is None and options.get("header") is False and names.classes:
        columns = zip(rows.schema.names, rows.columns, strict=True)
        label = next((c for c, values in columns if names.classes >= {*values.to_pylist()}), None)
    check_columns(filter(None, (wanted.key, label)), rows.schema.names)
    key = "file" if name == "lines" else wanted.key or _key_column(file.path, rows, names, label)
    return _TableSheet(rows, key, label)


def _read_table(file: StoredFile, reader: str, options: dict[str, Any]) -> pa.Table:
    reader_class = pkgutil.resolve_name(TABLE_READERS[reader])
    check_reader_options(reader, reader_class, options)
    try:
        table: FileTableReader = reader_class(file.path, **options)
        table.use_files([file])
        batches = [batch for task in table.tasks() for batch in table.read_batches(task)]
    except DataprepError as error:
        if "reader option" not in str(error):
            raise
        raise DataprepError(
            f"{error} For an annotation file, write annotation_options= before such an option, "
            "as in --reader-option annotation_options=quote=none."
        ) from None
    return pa.Table.from_batches(batches, table.schema)


def _are_transcripts(head: str, names: SourceNames) -> bool:
    """Return True for lines of a file's name, a space and any text, as Kaldi writes them."""
    return any(map(names.has, re.findall(r"^([^\s,;|]+) ", head, re.MULTILINE)))


def _normalize_name(name: object) -> str:
    """Return a file name from the annotations with forward slashes, and none in front."""
    path = unicodedata.normalize("NFC", str(name)).strip().replace("\\", "/")
    return path.removeprefix("./").lstrip("/")


def _base_name(name: object) -> str:
    return _normalize_name(name).rpartition("/")[2]


def _clean_label(label: object) -> object:
    if isinstance(label, list):
        return list(map(_clean_label, label))
    return (clean_name(label) or None) if isinstance(label, str) else label


class _TableSheet(Sheet):
    """Annotations from a table, in which one column names the files and the others are features."""

    def __init__(self, table: pa.Table, key: str, label: str | None) -> None:
        columns = table.schema.names
        self.rows = collections.defaultdict(list)
        for row in table.to_pylist():
            self.rows[_normalize_name("" if row[key] is None else row[key])].append(row)
        # Each feature's column.
        self._columns = {
            f"annotation_{name}" if name in (*_OWN_FEATURES, "label") else name: name
            for name in columns
            if name != key and not (name == label == "label")
        }
        self._columns |= {"label": label} if label else {}
        self._types = {name: table[column].type for name, column in self._columns.items()}
        self.class_names = []
        if label:
            is_list = isinstance(table[label].type, pa.ListType | pa.LargeListType)
            chunks = [chunk.flatten() if is_list else chunk for chunk in table[label].chunks]
            texts = {clean_name(v) for one in chunks for v in one.to_pylist() if isinstance(v, str)}
            if texts:
                self.class_names = sorted(texts - {""}, key=storage.natural_key)
                self._types["label"] = pa.list_(pa.int64()) if is_list else pa.int64()

    def types(self, as_lists: bool) -> dict[str, pa.DataType]:
        return {name: pa.list_(type) if as_lists else type for name, type in self._types.items()}

    def features(self, key: str, as_lists: bool) -> Row:
        rows = self.rows[key]
        made = {name: [row[column] for row in rows] for name, column in self._columns.items()}
        if "label" in made:
            made["label"] = list(map(_clean_label, made["label"]))
        return made if as_lists else {name: values[0] for name, values in made.items()}


def _key_column(path: str, table: pa.Table, names: SourceNames, label: str | None) -> str:
    """Return the column that names the files. Whole names win over stems, and a tie is refused."""
    columns = {
        name: ["" if value is None else _base_name(value) for value in column.to_pylist()]
        for name, column in zip(table.schema.names, table.columns, strict=True)
        if name != label and re.search(r"^(\w*string\w*|u?int\d+|dictionary.*)$", str(column.type))
    }
    for known in (names.whole, names.partial):
        scores = {name: sum(v in known for v in set(values)) for name, values in columns.items()}
        if not any(scores.values()):
            continue
        best = max(scores, key=scores.__getitem__)
        for other, score in scores.items():
            if 2 * score > scores[best] and columns[other] != columns[best]:
                raise DataprepError(
                    f"The columns {best!r} and {other!r} of {path} both name the source's files. "
                    f"Pass the reader option annotation_key={best} or annotation_key={other}."
                )
        return best
    raise DataprepError(
        f"No column of {path} holds the name of a file in the source, such as "
        f"{max(names.whole, key=len, default='')!r}. Its columns are: "
        f"{', '.join(table.schema.names):.300}. Check that it describes these files."
    )


class _CocoSheet(Sheet):
    """Annotations from a COCO file. Each object is a row, with its category and image size."""

    def __init__(self, path: str, document: dict[str, Any]) -> None:
        try:
            listed = document.get("categories", ())
            categories = {one["id"]: clean_name(str(one["name"])) for one in listed}
            self.class_names = list(dict.fromkeys(categories[id] for id in sorted(categories)))
            images = {image["id"]: image for image in document["images"]}
            self._images = {_normalize_name(image["file_name"]): image for image in images.values()}
            if len(self._images) < len(document["images"]):
                raise ValueError("two images have the same id or file_name")
            self.rows = {name: [] for name in self._images}
            self._keys: set[str] = set()
            annotations = document.get("annotations", ())
            # The panoptic format has one annotation for each image: its mask, and its segments.
            panoptic = [one for one in annotations if "segments_info" in one]
            self._masks = {one["image_id"]: one["file_name"] for one in panoptic}
            segments = (
                {**segment, "segment_id": segment["id"], "image_id": one["image_id"]}
                | {"mask_file_name": one["file_name"]}
                for one in panoptic
                for segment in one["segments_info"]
            )
            for row in segments if panoptic else annotations:
                image = images[row["image_id"]]
                self._keys.update(row)
                if "category_id" in row and categories:
                    row["category"] = categories[row["category_id"]]
                row |= {k: image[k] for k in ("file_name", "width", "height") if k in image}
                self.rows[_normalize_name(image["file_name"])].append(row)
        except (KeyError, TypeError, ValueError) as error:
            problem = f"it lacks the key or id {error}" if isinstance(error, KeyError) else error
            raise DataprepError(f"{path} isn't a whole COCO file: {problem}. Mend it.") from None
        self._has_labels = bool(categories) and "category_id" in self._keys
        self._is_numbered = all(isinstance(id, int) for id in images)
        if not self._has_labels:
            self.class_names = []

    def types(self, as_lists: bool) -> dict[str, pa.DataType]:
        objects = {key: pa.list_(type) for key, type in _COCO_OBJECT.items() if key in self._keys}
        labels = {"label": pa.list_(pa.int64())} if self._has_labels else {}
        return (
            _COCO_IMAGE
            | ({} if self._is_numbered else {"image_id": pa.string()})
            | ({"mask_file_name": pa.string()} if self._masks else {})
            | objects
            | labels
        )

    def features(self, key: str, as_lists: bool) -> Row:
        image, rows = self._images[key], self.rows[key]
        made: Row = {"image_id": image["id"] if self._is_numbered else str(image["id"])}
        made |= {name: image.get(name) for name in ("width", "height")}
        if self._masks:
            made["mask_file_name"] = self._masks.get(image["id"])
        for name in _COCO_OBJECT:
            if name in self._keys:
                made[name] = [_coco_value(name, row.get(name)) for row in rows]
        if self._has_labels:
            made["label"] = [row.get("category") for row in rows]
        return made


def _coco_value(name: str, value: Any) -> Any:
    """Convert a COCO value to its feature's one type, since JSON may write 12.0 as 12."""
    if name == "segmentation":  # Polygons for some objects, and a run-length mask for others.
        return json.dumps(value, separators=(",", ":"))
    if value is None:
        return None
    if name in ("bbox", "keypoints"):
        return list(map(float, value))
    return float(value) if name == "area" else int(value) if name == "iscrowd" else value
