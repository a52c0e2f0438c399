"""Makes small pictures of the images in a few records, for the report."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from dataprep.statistics.plain import PlainValue, plain_values
from readers.arrow.buffers import numbers_of, offsets_from
from readers.examples.features import Stored
from readers.schema import Feature

if TYPE_CHECKING:
    from PIL.Image import Image

_SIDE = 128
_MIN_ARRAY_SIDE = 8
_CHANNELS = (1, 3, 4)
# Other formats are rare in datasets, and Pillow starts outside programs for some.
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF")
_EXIF_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
# Corners up to this are shares of the image, not pixels. Rounding takes some a little past 1.
_LARGEST_FRACTION = 1.01
_MAX_BOXES = 200


class Box(NamedTuple):
    """The bounding box of an object. Its edges are shares of the image's width and height."""

    left: float
    top: float
    right: float
    bottom: float
    label: PlainValue | None


@dataclass(frozen=True)
class Thumbnail:
    """A small picture of the first image in one record.

    Attributes:
        feature: The name of the feature that holds the image.
        png: The picture as a PNG file, or None if the image could not be decoded.
        width: The original image's width in pixels.
        height: The original image's height in pixels.
        label: The record's label, if it has exactly one.
        filename: The record's feature "filename", if it has one.
        boxes: The bounding boxes that the record holds.
    """

    feature: str
    png: bytes | None
    width: int
    height: int
    label: PlainValue | None = None
    filename: str | None = None
    boxes: tuple[Box, ...] = ()


def thumbnails_of(
    rows: list[int], schema: Mapping[str, Feature], stored: Mapping[str, Stored], label: str
) -> list[Thumbnail]:
    """Make a thumbnail of the first image in each of `rows`, and skip the rows that have none.

    An image is the bytes of an image file, or an array of numbers that is shaped like an image.
    """
    if not rows:
        return []
    offsets = {name: offsets_from(part.counts) for name, part in stored.items()}

    def values(name: str, row: int) -> pa.Array:
        return stored[name].values[offsets[name][row] : offsets[name][row + 1]]

    def single(name: str, row: int) -> PlainValue | None:
        found = values(name, row) if name in stored else []
        return plain_values(found)[0] if len(found) == 1 else None

    thumbnails = []
    for row in rows:
        for name, feature in schema.items():
            if picture := _make_picture(feature, values(name, row)):
                filename = single("filename", row)
                filename = None if filename is None else str(filename)
                record = {other: values(other, row) for other in stored if other != name}
                boxes = _find_boxes(record, label, *picture[1:]) if picture[0] else ()
                thumbnails.append(Thumbnail(name, *picture, single(label, row), filename, boxes))
                break
    return thumbnails


def _make_picture(feature: Feature, values: pa.Array) -> tuple[bytes | None, int, int] | None:
    """Return the PNG, width and height of one record's feature, or None if it is not an image."""
    if not len(values):
        return None
    if values.type == pa.large_binary():
        return _picture_of_file(values[0].as_py())
    if _is_numeric(values) and feature.fixed and len(feature.block) in (2, 3):
        pixels = numbers_of(values.cast(pa.float64(), safe=False), np.float64)
        if len(pixels) == np.prod(feature.block):
            return _picture_of_array(np.atleast_3d(pixels.reshape(feature.block)))
    return None


def _picture_of_file(data: bytes) -> tuple[bytes | None, int, int] | None:
    """Return the PNG, width and height of an image file, or None for bytes of any other kind.

    The PNG is None if the file is damaged or too large to decode.
    """
    from PIL import Image, ImageOps, UnidentifiedImageError

    size = (0, 0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
            size = image.size
            image.draft("RGB", (_SIDE, _SIDE))
            if image.mode.startswith(("I", "F")):
                return _picture_of_array(np.atleast_3d(np.asarray(image, np.float64)))
            if image.getexif().get(_EXIF_ORIENTATION) in _QUARTER_TURNS:
                size = (size[1], size[0])
            return _small_png(ImageOps.exif_transpose(image).convert("RGBA")), size[0], size[1]
    except UnidentifiedImageError:
        return None
    except Exception:  # Pillow's decoders raise many kinds of error for a damaged file.
        return None, *size


def _picture_of_array(pixels: np.ndarray) -> tuple[bytes, int, int] | None:
    """Return the PNG, width and height of an array, or None if its shape is not an image's."""
    from PIL import Image

    if pixels.shape[2] not in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    height, width, channels = pixels.shape
    if channels not in _CHANNELS or min(height, width) < _MIN_ARRAY_SIDE:
        return None
    # Arrays come in any range: 0 to 1, 0 to 255, or standardised.
    pixels = np.where(np.isfinite(pixels), pixels, 0) / 2
    low, high = min(pixels.min(), 0), pixels.max()
    shades = ((pixels - low) / (high - low or 1) * 255).round().astype(np.uint8)
    return _small_png(Image.fromarray(shades[..., 0] if channels == 1 else shades)), width, height


def _small_png(image: Image) -> bytes:
    image.thumbnail((_SIDE, _SIDE))
    image.info.clear()
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def _find_boxes(
    record: Mapping[str, pa.Array], label: str, width: int, height: int
) -> tuple[Box, ...]:
    """Read boxes from COCO's feature `bbox`, or from features named xmin, ymin, xmax and ymax."""
    numbers = {
        name: numbers_of(values.cast(pa.float64(), safe=False), np.float64)
        for name, values in record.items()
        if _is_numeric(values)
    }
    named = {re.split("[./]", name.lower())[-1].replace("_", ""): v for name, v in numbers.items()}
    if "bbox" in numbers and len(numbers["bbox"]) % 4 == 0:
        corners = numbers["bbox"].reshape(-1, 4).copy()
        corners[:, 2:] += corners[:, :2]
    elif named.keys() >= set(_CORNERS) and len({len(named[name]) for name in _CORNERS}) == 1:
        corners = np.stack([named[name] for name in _CORNERS], axis=1)
    else:
        return ()
    labels = plain_values(record[label]) if len(record.get(label, ())) == len(corners) else None
    finite = np.isfinite(corners).all(axis=1)
    if corners[finite].max(initial=0) > _LARGEST_FRACTION:
        # The record's own size comes first: a hook may have shrunk the image and kept the boxes.
        sides = [numbers.get(name, np.empty(0)) for name in ("width", "height")]
        if all(len(side) == 1 and side[0] > 0 for side in sides):
            width, height = (side[0] for side in sides)
        corners = corners / [width, height, width, height]
    return tuple(
        Box._make([*corners[index].clip(0, 1).tolist(), labels and labels[index]])
        for index in np.flatnonzero(finite)[:_MAX_BOXES]
    )


def _is_numeric(values: pa.Array) -> bool:
    return pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
