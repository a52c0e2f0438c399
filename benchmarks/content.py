"""Real text and photographs, for the benchmarks whose results depend on how data compresses.

Both come from the pinned packages of the development environment, so nothing is downloaded.
"""

from __future__ import annotations

import functools
import importlib.util
import io
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

_DOCUMENTED = ("sklearn", "scipy", "pandas", "matplotlib", "keras", "torch")
_JPEG_SIDE = 560


@functools.cache
def prose() -> str:
    """Return the distinct paragraphs of six libraries' docstrings: megabytes of English."""
    paragraphs: dict[str, None] = {}
    for package in _DOCUMENTED:
        for path in sorted(_folder_of(package).rglob("*.py")):
            for docstring in path.read_text("utf-8", "replace").split('"""')[1::2]:
                for paragraph in re.split(r"\n\s*\n", docstring):
                    if len(paragraph) > 80 and ">>>" not in paragraph:
                        paragraphs[" ".join(paragraph.split())] = None
    return "\n".join(paragraphs)


def documents(shortest: int, longest: int, seed: int = 0) -> Iterator[str]:
    """Yield endless consecutive cuts of the prose, with lengths in a range of characters.

    The prose comes round again too far back for a compressor to match it.
    """
    text, random = prose(), np.random.default_rng(seed)
    start = int(random.integers(len(text)))
    while True:
        for length in random.integers(shortest, longest + 1, 4096).tolist():
            if start + length > len(text):
                start = int(random.integers(1000))
            yield text[start : start + length]
            start += length


def pixels(side: int, seed: int = 0) -> Iterator[np.ndarray]:
    """Yield endless square RGB crops of scikit-learn's two sample photographs."""
    paths = sorted((_folder_of("sklearn") / "datasets" / "images").glob("*.jpg"))
    photographs = [Image.open(path).convert("RGB") for path in paths]
    random = np.random.default_rng(seed)
    while True:
        for photograph in photographs:
            crop = int(random.integers(300, photograph.height))
            left, top = (int(random.integers(size - crop + 1)) for size in photograph.size)
            yield np.asarray(
                photograph.resize((side, side), box=(left, top, left + crop, top + crop))
            )


def jpegs(count: int, seed: int = 0) -> list[bytes]:
    """Return distinct JPEGs of those crops, of 100 kB on average."""
    found = []
    for _, image in zip(range(count), pixels(_JPEG_SIDE, seed), strict=False):
        Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=95)
        found.append(file.getvalue())
    return found


def _folder_of(package: str) -> Path:
    return Path(importlib.util.find_spec(package).origin).parent
