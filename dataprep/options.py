"""The options of a conversion, each declared once. They are checked once and then trusted."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dataprep.runtime.engines import ENGINES
from readers.errors import DataprepError, UsageError
from readers.formats.table import DEFAULT_FORMAT, FORMATS
from readers.options import (
    check_integer,
    declarations,
    integer,
    option,
    parse_list,
    parse_params,
    parse_size,
    switch,
)

DEFAULT_SHARD_SIZE = 128_000_000
DEFAULT_KEEP_DAYS = 7
_MOST_KEEP_DAYS = 1_000_000
_COMPRESSIONS = tuple(dict.fromkeys(one for row in FORMATS.values() for one in row.compressions))


@dataclass(frozen=True, kw_only=True)
class ConvertOptions:
    """The options of `dataprep.convert` and of `dataprep convert`. Build it with `parse`."""

    hook_params: Mapping[str, Any] = option({}, "Keyword arguments for the hook.", "K=V;...")
    batch_size: int | None = integer("Inputs in each call of prepare_batch.")
    input_timeout: float | None = option(
        None, "The longest that a hook may take on one input.", "SECONDS", type=float, is_free=True
    )
    format: str = option(DEFAULT_FORMAT, f"[default: {DEFAULT_FORMAT}]", choices=tuple(FORMATS))
    compression: str = option(
        "auto",
        "auto, the default, is Snappy where it gains for RecordIO, and none for TFRecord.",
        choices=_COMPRESSIONS,
    )
    records_per_file: int | None = integer("Records in each shard.")
    shard_size: int | None = option(None, "The most in a shard.  [default: 128MB]", "SIZE", least=1)
    workers: int | None = integer("Processes.  [default: one per core]", is_free=True)
    engine: str = option("local", "[default: local]", choices=tuple(ENGINES), is_free=True)
    master: str | None = option(None, "The Spark master, or sc://HOST:PORT.", "URL", is_free=True)
    overwrite: bool = switch("Replace the dataset in OUT.", is_free=True)
    append: bool = switch("Add to the dataset in OUT.", is_free=True)
    update: bool = switch("Bring OUT up to date, redoing only what changed.", is_free=True)
    keep_days: int | None = integer(
        f"How long replaced versions stay. 0 keeps none.  [default: {DEFAULT_KEEP_DAYS}]",
        least=0,
        is_free=True,
    )
    allow_shrink: bool = switch("Let --update lose half of the records or more.", is_free=True)
    dry_run: bool = switch("Print what would be done, and change nothing.", is_free=True)
    flat: bool = switch("Write only shards, straight into OUT.")
    sync: bool = switch("Wait until the disk has it.  [default: sync]", default=True, is_free=True)
    on_error: str = option("fail", "[default: fail]", choices=("fail", "skip"), is_free=True)
    max_errors: int | None = integer(
        "Stop after skipping more than N inputs.", least=0, is_free=True
    )
    shuffle: bool = switch("Put the records in random order.")
    seed: int = integer("The shuffle's seed.  [default: 0]", default=0, least=0)
    shuffle_memory: int = option(
        DEFAULT_SHARD_SIZE, "For each worker.  [default: 128MB]", "SIZE", least=1
    )
    split: tuple[tuple[str, float], ...] = option(
        (), "Such as train=0.9,val=0.1; or folders, or none.", "NAME=SHARE,..."
    )
    split_folders: bool = False  # Set by split="folders".
    split_none: bool = False  # Set by split="none".
    split_key: str | None = option(None, "What decides the split of a table's row.", "COLUMN")
    split_by: str | None = option(None, "The column that names each record's split.", "COLUMN")
    dedup: str | None = option(None, "Keep only the first record of each value.", "FEATURE")
    raw_arrays: bool = switch("Store numeric arrays as their bytes.")
    random_access: bool = switch("Index every record, for fast lookups.")
    exact: tuple[str, ...] = option((), "Store these float64 or uint64 features as bytes.", "A,B")
    float32: tuple[str, ...] = option((), "Round these float64 features, or all.", "A,B")
    classes: tuple[str, ...] | None = option(
        None, "Class numbers: a dataset, a text file or A,B.", "FROM"
    )
    limit: int | None = integer("Convert only the first N inputs.")

    @classmethod
    def parse(cls, **given: Any) -> ConvertOptions:
        """Build options from values as users write them. None stands for the default."""
        try:
            return cls._parse({name: value for name, value in given.items() if value is not None})
        except DataprepError as error:
            raise UsageError(*error.args) from None

    @classmethod
    def _parse(cls, values: dict[str, Any]) -> ConvertOptions:
        for name, declared in DECLARATIONS.items():
            if name in values and declared.choices:
                values[name] = str(values[name]).lower()
            elif name in values and declared.metavar == "SIZE":
                values[name] = parse_size(name, values[name])
        if "records_per_file" not in values:
            values.setdefault("shard_size", DEFAULT_SHARD_SIZE)
        row = FORMATS.get(values.get("format", DEFAULT_FORMAT))
        if row and values.get("compression", "auto") == "auto":
            values["compression"] = "none" if values.get("random_access") else row.compressions[0]
        if "master" in values:
            values.setdefault("engine", "spark")
        if (word := str(values.get("split", "")).strip().lower()) in ("folders", "none"):
            values |= {"split": (), f"split_{word}": True}
        values["split"] = parse_split(values.get("split", ()))
        for name in ("exact", "float32"):
            values[name] = tuple(parse_list(values.get(name, ())))
        if isinstance(values.get("hook_params"), str):
            values["hook_params"] = parse_params("--hook-params", values["hook_params"])
        return cls(**values)

    def __post_init__(self) -> None:
        for name, declared in DECLARATIONS.items():
            value, choices = getattr(self, name), declared.choices
            if name == "compression":  # The format, which is declared before it, is checked.
                choices = tuple(dict.fromkeys(("auto", *FORMATS[self.format].compressions)))
                name = f"{self.format}'s compression"
            if choices and value not in choices:
                raise DataprepError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")
            if declared.least is not None and value is not None:
                object.__setattr__(self, name, check_integer(name, value, least=declared.least))
        if (timeout := self.input_timeout) is not None and not (
            isinstance(timeout, int | float) and 0 < timeout < math.inf
        ):
            raise DataprepError(f"input_timeout must be seconds above 0; got {timeout!r}.")
        check_keep_days(self.keep_days)
        use_data = "Leave --flat out: OUT/data, or OUT/SPLIT, holds only shards too."
        for wrong, problem in (
            (self.overwrite and self.append, "Give --overwrite or --append, not both."),
            (self.update and self.append, "Give --update or --append, not both."),
            (self.update and self.overwrite, "Give --update or --overwrite, not both."),
            (self.master and self.engine != "spark", "--master needs --engine spark."),
            (self.max_errors and self.on_error == "fail", "--max-errors needs --on-error skip."),
            ({*self.exact} & {*self.float32}, "Name a feature in --exact or --float32, not both."),
            (self.split_key and not self.split, "--split-key needs --split with shares."),
            (
                self.split_by and (self.split or self.split_folders or self.split_none),
                "Give --split or --split-by, not both.",
            ),
            (
                self.random_access and self.compression != "none",
                "--random-access needs uncompressed shards. Leave --compression out.",
            ),
            (self.flat and self.random_access, f"--random-access needs an index. {use_data}"),
            (self.flat and self.raw_arrays, f"--raw-arrays needs a schema. {use_data}"),
            (self.flat and self.keep_days, f"--keep-days needs a manifest. {use_data}"),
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
    def encoding(self) -> dict[str, Any]:
        """The options that the encoders take."""
        return {"exact": self.exact, "float32": self.float32, "raw_arrays": self.raw_arrays}

    @property
    def suffix(self) -> str:
        return FORMATS[self.format].suffix(self.compression)

    def identity(self) -> dict[str, Any]:
        """Return the options that decide the output's bytes, without the hook's parameters."""
        free = {"hook_params", *(name for name, one in DECLARATIONS.items() if one.is_free)}
        return {name: value for name, value in vars(self).items() if name not in free}

    def as_typed(self) -> dict[str, Any]:
        """Return the options of `identity` that differ from the defaults, as a user types them."""
        usual = ConvertOptions.parse().identity()
        typed = {k: value for k, value in self.identity().items() if value and value != usual[k]}
        for word in ("folders", "none"):
            if typed.pop(f"split_{word}", False):
                typed["split"] = word
        if self.split:
            typed["split"] = ",".join(f"{name}={share}" for name, share in self.split)
        return typed


DECLARATIONS = declarations(ConvertOptions)


def check_keep_days(days: int | None) -> int | None:
    """Return `days`, and refuse a time that is not whole days, or that no calendar reaches."""
    if days is not None and not (type(days) is int and 0 <= days <= _MOST_KEEP_DAYS):
        raise UsageError(
            f"keep_days must be a whole number from 0 to {_MOST_KEEP_DAYS:,}; got {days!r}."
        )
    return days


def parse_split(split: str | Mapping[str, float] | tuple[()]) -> tuple[tuple[str, float], ...]:
    """Return the splits' names and shares, from a mapping or text such as train=0.9,val=0.1."""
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
