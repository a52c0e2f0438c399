"""What an append must share with its dataset, so that the old records keep their meaning."""

from __future__ import annotations

import json
from typing import Any

from dataprep.encoding.features import SchemaConflictError
from dataprep.options import ConvertOptions
from readers.datasets.manifest import Manifest
from readers.datasets.origin import origins
from readers.errors import DataprepError
from readers.io import storage
from readers.redaction import stored_rejection
from readers.schema import DECIMAL, Feature, Schema, merge_schemas

_SPLIT_RULE = ("split", "split_key", "split_by")
# Values of these types are read the same once the type is unknown.
_AS_STORED = (None, "int64", "float", "double", "binary", "large_binary")


def check_options(output: str, base: Manifest, options: ConvertOptions) -> None:
    """Refuse another format, compression or split rule than the dataset's."""
    pairs: list[tuple[str, object, object]] = [
        ("format", base.format, options.format),
        ("compression", base.compression, options.compression),
    ]
    if options.split or (options.is_split and base.shards and not base.splits):
        pairs.append(("splits", base.splits, [name for name, _ in options.split] or "others"))
    rules = [rule for one in origins(base) if (rule := _split_rule(one["options"]))]
    if rules and options.is_split:
        pairs.append(("split rule", rules[0], _split_rule(options.as_typed())))
    for what, old, new in pairs:
        if old != new:
            raise DataprepError(
                f"{output} has the {what} {old!r}, and this append {new!r}. Give the same."
            )
    if options.split and not rules:
        raise DataprepError(
            f"{output} doesn't record its split's shares and key, so an append could put one key "
            "on two sides. Convert all the sources again, with --overwrite."
        )


def _split_rule(typed: dict[str, object]) -> str:
    return " ".join(f"--{n.replace('_', '-')} {typed[n]}" for n in _SPLIT_RULE if n in typed)


def read_rejections(output: str, base: Manifest | None) -> list[dict[str, str]]:
    """Return the rejected inputs that the dataset lists already."""
    if base is None or base.rejected is None:
        return []
    lines = storage.read_bytes(storage.join(output, base.rejected)).splitlines()
    return [stored_rejection(**json.loads(line)) for line in lines]


def check_splits(output: str, base: Manifest, splits: list[str]) -> None:
    if bool(base.splits) != bool(splits) and (base.splits or base.shards):
        raise SchemaConflictError(
            f"{output} has the splits {base.splits!r}, and this append {splits!r}. Give the same."
            + " --split none merges a source's own splits." * bool(splits)
        )


def check_records(
    output: str, base: Manifest, schema: Schema | None, class_names: list[str] | None
) -> None:
    """Refuse records whose classes or features would change how the old ones read."""
    old_names, new_names = base.class_names or [], class_names or []
    if new_names and new_names[: len(old_names)] != old_names:
        raise SchemaConflictError(
            f"{output} numbers its classes differently. Convert to a new folder."
        )
    if base.schema is None or schema is None:
        if base.schema is not None or schema is not None:
            side = "the new ones" if schema is None else f"those of {output}"
            raise SchemaConflictError(
                f"Of the records, only {side} are plain bytes, so no schema would describe them "
                "all. Have the hook give the same kind of value as before, or use a new folder."
            )
        return
    problems = [
        f"{n!r} is missing" for n, f in base.schema.items() if n not in schema and not f.nullable
    ]
    problems += [
        f"{n!r} is new" for n, f in schema.items() if n not in base.schema and not f.nullable
    ]
    # Without a ledger, only the records' bytes show that an input is appended a second time.
    unlisted = [one for one in base.conversions if "ledger" not in one]
    if exact := [n for n in rounded_features(unlisted) if n in schema and schema[n].has_rest]:
        raise SchemaConflictError(
            f"{output} holds {', '.join(exact)} rounded to float32. Append with "
            f"--float32 {','.join(exact)}, or convert everything anew to keep every bit."
        )
    merged = merge_schemas(base.schema, schema)
    problems += [
        f"{name!r} is {schema[name].type_text} here and {old.type_text} there"
        for name, old in base.schema.items()
        if not _reads_the_same(old, merged[name])
    ]
    if problems:
        raise SchemaConflictError(
            f"The records don't have the features of {output}: {', '.join(problems)}. "
            "Give them the same features, or convert to a new folder."
        )


def rounded_features(conversions: list[dict[str, Any]]) -> list[str]:
    """Return the float64 features that any of a manifest's `conversions` rounded."""
    return sorted({name for one in conversions for name in one.get("narrowed", ())})


def _reads_the_same(old: Feature, merged: Feature) -> bool:
    """Return True if the old records would still be decoded with their own type and shape."""
    is_wider_decimal = all(DECIMAL.fullmatch(f.dtype or "") for f in (old, merged))
    keeps_type = old.dtype == merged.dtype or old.dtype in _AS_STORED or is_wider_decimal
    keeps_rank = len(old.shape) == len(merged.shape) or old.shaped
    return old.kind is None or (keeps_type and keeps_rank)
