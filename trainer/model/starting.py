"""What a training starts from: an earlier run, the types of its data, and fitted statistics.

This runs in the launching process, which reads the model file without running it.
"""

from __future__ import annotations

import ast
from dataclasses import replace
from typing import NamedTuple

from dataprep.progress import OnProgress
from dataprep.runtime.userfile import Bundle
from dataprep.statistics.fitted import FittedStats, fit_stats
from readers.base import Reader
from readers.errors import DataprepError, UsageError
from readers.io import storage
from readers.redaction import shown_source
from readers.schema import Feature, Schema
from trainer.data.sources import schema_of_reader
from trainer.data.views import declared_schema, in_trained_types, is_table, time_kind
from trainer.options import TrainOptions
from trainer.store.card import Card, check_classes
from trainer.store.checkpoints import INDEX, CheckpointStore, find_weights


class WarmStart(NamedTuple):
    """The earlier model that a new run begins with.

    Attributes:
        weights: A Keras file or a checkpoint.
        card: The card of the run that wrote the weights, which is blank if there is none.
        checkpoint: With `--continue-from`, the checkpoint that has the optimizer's state.
    """

    weights: str
    card: Card
    checkpoint: str | None = None


def resumed_card(options: TrainOptions) -> Card | None:
    """Return the card of the run in the output, if it has a checkpoint to resume from."""
    output = str(options.output)
    if CheckpointStore(output).latest_state() is None:
        return None
    card = Card.of_run(output)
    if options.continue_from and card.continued_from != shown_source(str(options.continue_from)):
        raise UsageError(
            f"{output} holds a run that did not continue {options.continue_from}. Choose another "
            "--output or, to resume the run that is there, leave out --continue-from."
        )
    return card


def find_start(options: TrainOptions) -> WarmStart | None:
    """Find what `--init-from` or `--continue-from` names, and refuse a run that is not fit."""
    if not (path := str(options.continue_from or options.init_from or "")):
        return None
    card = Card.beside(weights := find_weights(path))
    card.check_accepted(path)
    if options.init_from:
        return WarmStart(weights, card)
    if storage.is_file(storage.join(path, INDEX)):
        return WarmStart(weights, card, weights)
    if storage.is_file(path) or (latest := CheckpointStore(path).latest()) is None:
        raise DataprepError(
            f"{path} has no checkpoint, and so no optimizer state to continue with. Give the "
            "--output of a training, or use --init-from for the weights alone."
        )
    if not card.is_finished:
        raise DataprepError(
            f"The run in {path} has not finished, so it has missed some of its data. Run its "
            f"command again or, to continue from where it is, give {latest.path}."
        )
    return WarmStart(weights, card, latest.path)


def starting_card(
    options: TrainOptions,
    code: Bundle,
    data: Reader,
    resumed: Card | None,
    start: WarmStart | None,
    progress: OnProgress | None,
) -> Card:
    """Return what a training knows before it builds its model."""
    earlier = start.card if start else Card()
    if resumed is not None:
        card = resumed
    elif options.continue_from:
        check_classes(earlier.class_names, data)
        source = shown_source(str(options.continue_from))
        card = replace(earlier, stats=None, preprocessing=[], continued_from=source)
    else:
        card = Card()
    found = schema_of_reader(data) if options.label else declared_schema(data)
    if card.columns is None:
        card = replace(card, columns=found and _aligned(found, earlier.columns or {}))
    if card.is_table is None and found:
        card = replace(card, is_table=is_table(data))
    if card.stats is None and _asks_for_stats(code, options):
        card = replace(card, stats=_statistics(options, data, card, earlier, progress))
    return card


def _statistics(
    options: TrainOptions, data: Reader, card: Card, earlier: Card, progress: OnProgress | None
) -> FittedStats:
    """Scan the data in the types of the `card`, and add its values to the `earlier` statistics.

    The scan refuses no column. That is left to the input pipeline, which knows those in use.
    """
    found, types = declared_schema(data) or {}, dict(card.columns or {})
    # A vocabulary of integers must go on growing after a null has made pandas write floats.
    for name in earlier.stats.integer_features() if earlier.stats else ():
        if name in types and types[name].kind == "float":
            types[name] = replace(types[name], kind="int64", dtype="int64")
    stats = fit_stats(
        in_trained_types(data, types, names=found, is_strict=False),
        engine=options.engine,
        workers=options.workers if options.engine != "local" else None,
        master=options.master,
        progress=progress,
    )
    if earlier.stats is None:
        return stats
    # Text and numbers can't share a vocabulary. A changed model takes the new one. The same model
    # is built as before, so that its input pipeline can refuse the column by name.
    retyped = [
        name
        for name, then in (earlier.columns or {}).items()
        if name in found and {_is_text(then), _is_text(found[name])} == {True, False}
    ]
    if options.continue_from:
        return stats.without(retyped).after(earlier.stats)
    return stats.after(earlier.stats.without(retyped))


def _is_text(feature: Feature) -> bool | None:
    """Return whether a feature holds text rather than numbers, or None if it has only nulls."""
    is_packed = feature.raw or feature.dtype in ("double", "uint64")
    return feature.kind == "bytes" and not is_packed if feature.kind else None


def _aligned(found: Schema, earlier: Schema) -> Schema:
    """Give columns the order and the units of time that the weights of `--init-from` expect."""
    kept = iter([name for name in earlier if name in found])
    names = [next(kept) if name in earlier else name for name in found]
    times = {
        n: f for n, f in earlier.items() if n in found and (time_kind(f) or time_kind(found[n]))
    }
    return {name: times.get(name, found[name]) for name in names}


def _asks_for_stats(code: Bundle, options: TrainOptions) -> bool:
    """Return True if `custom_model` has a parameter `stats`.

    If the function's definition can't be found, any function with such a parameter counts.
    """
    if "stats" in (options.model_params or {}) or not code.mentions("stats"):
        return False
    try:
        trees: list[ast.AST] = [ast.parse(source) for source in code.code.values()]
    except SyntaxError:  # Loading the file reports it, with the line.
        return False
    names = {options.custom_model} if options.custom_model else {"custom_model", "CustomModel"}
    nodes = [node for tree in trees for node in ast.walk(tree)]
    functions = [
        one.args for one in nodes if isinstance(one, ast.FunctionDef) and one.name in names
    ]
    if functions:
        nodes = [node for arguments in functions for node in ast.walk(arguments)]
    return any(isinstance(node, ast.arg) and node.arg == "stats" for node in nodes)
