"""Fits the statistics that a `custom_model` asks for, once in the life of a model.

This runs in the launching process, which reads the model file without running it.
"""

from __future__ import annotations

import ast
import logging

from dataprep.progress import OnProgress
from dataprep.runtime.userfile import Bundle
from dataprep.statistics.fitted import FittedStats, fit_stats
from readers.base import Reader
from readers.errors import DataprepError
from trainer.options import TrainOptions
from trainer.store.card import Card
from trainer.store.checkpoints import find_weights

log = logging.getLogger("dataprep")


def starting_card(
    options: TrainOptions, code: Bundle, data: Reader, progress: OnProgress | None
) -> Card:
    """Return what a training knows at its start: the resumed run's record, or new statistics."""
    try:
        weights = find_weights(str(options.output))
    except DataprepError:
        resumed = Card()
    else:
        resumed = Card.beside(weights)
    stats = resumed.stats
    if stats is None and _asks_for_stats(code, options):
        workers = options.workers if options.engine != "local" else None
        stats = fit_stats(
            data, engine=options.engine, workers=workers, master=options.master, progress=progress
        )
        if options.init_from:
            stats = _with_inherited(stats, str(options.init_from))
    return Card(stats=stats, used=resumed.used, preprocessing=resumed.preprocessing)


def _with_inherited(stats: FittedStats, init_from: str) -> FittedStats:
    """Prefer the statistics of `init_from`, whose embedding rows stand for its vocabularies."""
    inherited = Card.beside(find_weights(init_from)).stats
    if inherited is None:
        return stats
    log.info("Features that %s was trained on keep its statistics.", init_from)
    return FittedStats(stats.records, {**stats, **inherited})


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
