"""What a conversion was asked to do: checked once, then trusted."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dataprep.runtime.engines import ENGINES
from readers.errors import DataprepError, UsageError
from readers.formats.table import DEFAULT_FORMAT, FORMATS
from readers.options import check_integer, parse_list, parse_params, parse_size

DEFAULT_SHARD_SIZE = 128_000_000

_AT_LEAST = {
    **dict.fromkeys(("records_per_file", "shard_size", "workers", "shuffle_memory", "limit"), 1),
    "batch_size": 1,
    **dict.fromkeys(("max_errors", "seed"), 0),
}
# These decide how the work is done, not what it writes, so a resumed job may change them.
_FREE = (
    *("workers", "engine", "master", "overwrite", "append", "update", "dry_run"),
    *("on_error", "max_errors", "input_timeout", "sync"),
)


@dataclass(frozen=True, kw_only=True)
class ConvertOptions:
    """The options of `dataprep.convert`, which describes them. Build it with `parse`."""

    format: str = DEFAULT_FORMAT
    compression: str = "auto"
    records_per_file: int | None = None
    shard_size: int | None = None
    workers: int | None = None
    engine: str = "local"
    master: str | None = None
    overwrite: bool = False
    append: bool = False
    update: bool = False
    dry_run: bool = False
    flat: bool = False
    sync: bool = True
    on_error: str = "fail"
    max_errors: int | None = None
    shuffle: bool = False
    seed: int = 0
    shuffle_memory: int = DEFAULT_SHARD_SIZE
    split: tuple[tuple[str, float], ...] = ()
    split_folders: bool = False
    split_key: str | None = None
    exact: tuple[str, ...] = ()
    limit: int | None = None
    hook_params: Mapping[str, Any] = field(default_factory=dict)
    batch_size: int | None = None
    input_timeout: float | None = None
    split_by: str | None = None
    dedup: str | None = None
    raw_arrays: bool = False
    random_access: bool = False
    classes: tuple[str, ...] | None = None

    @classmethod
    def parse(cls, **given: Any) -> ConvertOptions:
        """Takes sizes, splits and lists as users write them. None stands for the default."""
        try:
            return cls._parse({name: value for name, value in given.items() if value is not None})
        except DataprepError as error:
            raise UsageError(*error.args) from None

    @classmethod
    def _parse(cls, values: dict[str, Any]) -> ConvertOptions:
        for name in ("format", "compression", "engine", "on_error"):
            if name in values:
                values[name] = str(values[name]).lower()
        for name in ("shard_size", "shuffle_memory"):
            if name in values:
                values[name] = parse_size(name, values[name])
        if "records_per_file" not in values:
            values.setdefault("shard_size", DEFAULT_SHARD_SIZE)
        row = FORMATS.get(values.get("format", DEFAULT_FORMAT))
        if row and values.get("compression", "auto") == "auto":
            values["compression"] = "none" if values.get("random_access") else row.compressions[0]
        if "master" in values:
            values.setdefault("engine", "spark")
        if isinstance(values.get("split"), str) and values["split"].strip().lower() == "folders":
            values |= {"split": (), "split_folders": True}
        values["split"] = parse_split(values.get("split", ()))
        values["exact"] = tuple(parse_list(values.get("exact", ())))
        if isinstance(values.get("hook_params"), str):
            values["hook_params"] = parse_params("--hook-params", values["hook_params"])
        return cls(**values)

    def __post_init__(self) -> None:
        _check_choice("format", self.format, tuple(FORMATS))
        compressions = tuple(dict.fromkeys(("auto", *FORMATS[self.format].compressions)))
        _check_choice(f"{self.format}'s compression", self.compression, compressions)
        _check_choice("engine", self.engine, tuple(ENGINES))
        _check_choice("on_error", self.on_error, ("fail", "skip"))
        for name, least in _AT_LEAST.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check_integer(name, value, least=least))
        if (timeout := self.input_timeout) is not None and not (
            isinstance(timeout, int | float) and 0 < timeout < math.inf
        ):
            raise DataprepError(f"input_timeout must be seconds above 0; got {timeout!r}.")
        use_data = "Leave --flat out: OUT/data, or OUT/SPLIT, holds only shards too."
        for wrong, problem in (
            (self.overwrite and self.append, "Give --overwrite or --append, not both."),
            (self.update and self.append, "Give --update or --append, not both."),
            (self.update and self.overwrite, "Give --update or --overwrite, not both."),
            (self.master and self.engine != "spark", "--master needs --engine spark."),
            (self.max_errors and self.on_error == "fail", "--max-errors needs --on-error skip."),
            (self.split_key and not self.split, "--split-key needs --split with shares."),
            (
                self.split_by and (self.split or self.split_folders),
                "Give --split or --split-by, not both.",
            ),
            (
                self.random_access and self.compression != "none",
                "--random-access needs uncompressed shards. Leave --compression out.",
            ),
            (self.flat and self.random_access, f"--random-access needs an index. {use_data}"),
            (self.flat and self.raw_arrays, f"--raw-arrays needs a schema. {use_data}"),
            (self.flat and self.update, f"--update needs a manifest. {use_data}"),
            (self.flat and self.append, f"--append needs a manifest. {use_data}"),
            (self.flat and self.is_split, f"--split needs a folder for each split. {use_data}"),
            (self.flat and self.on_error == "skip", f"Rejected inputs need a file. {use_data}"),
        ):
            if wrong:
                raise DataprepError(problem)

    @property
    def is_split(self) -> bool:
        return bool(self.split or self.split_folders or self.split_by)

    @property
    def moves_records(self) -> bool:
        """Whether the records won't all lie in the order in which they were made."""
        return self.shuffle or self.dedup is not None

    @property
    def suffix(self) -> str:
        return FORMATS[self.format].suffix(self.compression)

    def identity(self) -> dict[str, Any]:
        """The options that decide the output's bytes, but for `hook_params`, which aren't JSON."""
        return {k: value for k, value in vars(self).items() if k not in (*_FREE, "hook_params")}

    def as_typed(self) -> dict[str, Any]:
        """Those of them that aren't at their defaults, as a user would give them."""
        usual = ConvertOptions.parse().identity()
        typed = {k: value for k, value in self.identity().items() if value and value != usual[k]}
        if typed.pop("split_folders", False):
            typed["split"] = "folders"
        elif self.split:
            typed["split"] = ",".join(f"{name}={share}" for name, share in self.split)
        return typed


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise DataprepError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")


def parse_split(split: Any) -> tuple[tuple[str, float], ...]:
    """Names and shares, from a mapping or from text such as train=0.9,val=0.1."""
    if not split:
        return ()
    rule = f"split must read like train=0.9,val=0.1; got {split!r}"
    try:
        pairs = (
            split.items()
            if isinstance(split, Mapping)
            else (p.split("=") for p in parse_list(split))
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
