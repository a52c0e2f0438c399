"""What a conversion was asked to do: checked once, then trusted."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from readers import tfrecord
from readers.errors import DataprepError
from readers.formats import chunks

DEFAULT_SHARD_SIZE = 128_000_000

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_COMPRESSIONS = {"recordio": chunks.COMPRESSIONS, "tfrecord": ("auto", *tfrecord.COMPRESSIONS)}
# These decide how the work is done, not what it writes, so a resumed job may change them.
_FREE = ("workers", "engine", "master", "overwrite", "on_error", "max_errors", "sync")


@dataclass(frozen=True, kw_only=True)
class ConvertOptions:
    """The options of `dataprep.convert`, which describes them. Build it with `parse`."""

    format: str = "recordio"
    compression: str = "auto"
    records_per_file: int | None = None
    shard_size: int | None = None
    workers: int | None = None
    engine: str = "local"
    master: str | None = None
    overwrite: bool = False
    append: bool = False
    flat: bool = False
    sync: bool = True
    on_error: str = "fail"
    max_errors: int | None = None
    shuffle: bool = False
    seed: int = 0
    shuffle_memory: int = DEFAULT_SHARD_SIZE
    split: tuple[tuple[str, float], ...] = ()
    split_key: str | None = None
    exact: tuple[str, ...] = ()
    limit: int | None = None

    @classmethod
    def parse(cls, **given: Any) -> ConvertOptions:
        """Takes sizes, splits and lists as users write them. None stands for the default."""
        values = {name: value for name, value in given.items() if value is not None}
        for name in ("format", "compression", "engine", "on_error"):
            if name in values:
                values[name] = str(values[name]).lower()
        for name in ("shard_size", "shuffle_memory"):
            if name in values:
                values[name] = parse_size(name, values[name])
        if "records_per_file" not in values:
            values.setdefault("shard_size", DEFAULT_SHARD_SIZE)
        if values.get("format") == "tfrecord" and values.get("compression", "auto") == "auto":
            values["compression"] = "none"
        if "master" in values:
            values.setdefault("engine", "spark")
        values["split"] = parse_split(values.get("split", ()))
        values["exact"] = _names(values.get("exact", ()))
        return cls(**values)

    def __post_init__(self) -> None:
        _check_choice("format", self.format, tuple(_COMPRESSIONS))
        _check_choice(f"{self.format}'s compression", self.compression, _COMPRESSIONS[self.format])
        _check_choice("engine", self.engine, ("local", "spark"))
        _check_choice("on_error", self.on_error, ("fail", "skip"))
        for name in ("records_per_file", "shard_size", "workers", "shuffle_memory", "limit"):
            _check_whole(name, getattr(self, name), least=1)
        for name in ("max_errors", "seed"):
            _check_whole(name, getattr(self, name), least=0)
        use_data = "Leave --flat out: OUT/data, or OUT/SPLIT, holds only shards too."
        for wrong, problem in (
            (self.overwrite and self.append, "Give --overwrite or --append, not both."),
            (self.master and self.engine != "spark", "--master needs --engine spark."),
            (self.max_errors and self.on_error == "fail", "--max-errors needs --on-error skip."),
            (self.split_key and not self.split, "--split-key needs --split."),
            (self.flat and self.append, f"--append needs a manifest. {use_data}"),
            (self.flat and self.split, f"--split needs a folder for each split. {use_data}"),
            (self.flat and self.on_error == "skip", f"Rejected inputs need a file. {use_data}"),
        ):
            if wrong:
                raise DataprepError(problem)

    @property
    def sides(self) -> list[str | None]:
        """The names of the splits, or None for a dataset that isn't split."""
        return [name for name, _ in self.split] or [None]

    @property
    def suffix(self) -> str:
        wrapped = {"gzip": ".gz", "zlib": ".zlib"} if self.format == "tfrecord" else {}
        return f".{self.format}{wrapped.get(self.compression, '')}"

    def identity(self) -> dict[str, Any]:
        """The options that decide the output's bytes."""
        return {name: value for name, value in vars(self).items() if name not in _FREE}


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise DataprepError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")


def _check_whole(name: str, value: Any, least: int) -> None:
    if value is not None and (type(value) is not int or value < least):
        raise DataprepError(f"{name} must be a whole number, at least {least}; got {value!r}.")


def _names(names: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(n.strip() for n in names.split(",")) if isinstance(names, str) else tuple(names)


def parse_size(name: str, size: int | str) -> int:
    """Bytes, from a number or from text such as 128MB (powers of 1000) or 64MiB (of 1024)."""
    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        raise DataprepError(f"{name} must be a size such as 128MB or 64MiB; got {size!r}.")
    number, prefix, binary = match.groups()
    power = " kmgt".index((prefix or " ").lower())
    return round(float(number) * (1024 if binary else 1000) ** power)


def parse_split(split: Any) -> tuple[tuple[str, float], ...]:
    """Names and shares, from a mapping or from text such as train=0.9,val=0.1."""
    if not split:
        return ()
    rule = f"split must read like train=0.9,val=0.1; got {split!r}"
    try:
        pairs = (
            split.items() if isinstance(split, Mapping) else (p.split("=") for p in _names(split))
        )
        shares = tuple((name.strip(), float(share)) for name, share in pairs)
    except (ValueError, AttributeError, TypeError):
        raise DataprepError(f"{rule}.") from None
    names = [name.lower() for name, _ in shares]
    if not all(re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name) and name != "index" for name in names):
        raise DataprepError(f"{rule}. A name has letters, digits, - and _, and isn't 'index'.")
    if len(set(names)) < len(names):
        raise DataprepError(f"{rule}, which names a split twice.")
    if not (all(s > 0 for _, s in shares) and math.isclose(sum(s for _, s in shares), 1)):
        raise DataprepError(f"{rule}. The shares must be positive and add up to 1.")
    return shares
