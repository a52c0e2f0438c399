"""Opens what a job's options name: stores, the model file's own reader, and a hook."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Iterator
from typing import Any

from dataprep.hooked import hooked_reader
from dataprep.progress import OnProgress
from dataprep.runtime.engines import ENGINES
from dataprep.runtime.userfile import Bundle
from readers.datasets.origin import data_origin
from readers.errors import DataprepError, UsageError
from readers.inventory.split_folders import ALL
from readers.io import storage
from readers.io.access import Access
from readers.options import parse_params
from readers.redaction import are_same, describe_values
from readers.registry import Source, open_reader
from readers.wording import counted
from trainer.compat import custom
from trainer.data.sources import Opener
from trainer.migrations import released_hook_digest
from trainer.options import InferenceOptions, Location, ModelOptions, PredictOptions
from trainer.store.card import Card

_SHAPING_OPTIONS = ("exact", "float32", "raw_arrays")
log = logging.getLogger("dataprep")


@contextlib.contextmanager
def reaching(options: ModelOptions, data: Source, *places: Location | None) -> Iterator[Access]:
    """Apply the job's `storage_options` to its own folders and files, within the block."""
    if hasattr(data, "read_records") and (options.cache_dir or options.cache_size):
        raise UsageError("The data is an open reader. Give cache_dir to open_reader instead.")
    access = Access(filter(None, places), options.storage_options)
    yield access


def job_opener(options: ModelOptions, code: Bundle) -> Opener:
    """Return the function that opens the job's sources: ours, or the model file's."""
    if code.mentions(custom.ROLE) and hasattr(code.load(), custom.ROLE):
        return functools.partial(custom.open_custom, code, options=_reader_options(options))
    return functools.partial(open_reader, **_reader_options(options))


def _reader_options(options: ModelOptions) -> dict[str, Any]:
    own = {name: getattr(options, name) for name in ("storage_options", "cache_dir", "cache_size")}
    return {name: value for name, value in own.items() if value} | dict(options.reader_options)


@contextlib.contextmanager
def scored_source(
    data: Source, options: InferenceOptions, trained: Card, progress: OnProgress | None
) -> Iterator[Source]:
    """Yield the data to evaluate or predict: `data`, or the records that `--hook` makes of it.

    The hook's records are stored as the training data's were.
    """
    if options.hook is None:
        yield data
        return
    # Keeping the source's splits would reorder the records. It serves only to refuse an
    # evaluation that mixes them unasked.
    wants_all = getattr(data, "serves_all_splits", options.reader_options.get("split") == ALL)
    is_merged = wants_all or isinstance(options, PredictOptions)
    with hooked_reader(
        data,
        options.hook,
        hook_params=options.hook_params,
        scratch=_shared_folder(options) if ENGINES[options.engine].is_remote else None,
        engine=options.engine,
        master=options.master,
        workers=options.workers,
        reader_options={} if hasattr(data, "read_records") else _reader_options(options),
        split="none" if is_merged else None,
        progress=progress,
        **_shaping_options(trained),
    ) as reader:
        if (dropped := reader.conversion.dropped) and isinstance(options, PredictOptions):
            inputs = counted(reader.conversion.inputs, "input")
            raise DataprepError(
                f"The hook gave no record for {dropped:,} of {inputs}, which would get no "
                "prediction. Use a hook, or --hook-params, that keep every input. To score only "
                "those that it keeps, run `dataprep convert` first."
            )
        for reason, count in reader.conversion.skipped_reasons.items():
            log.info("Skipped before the hook: %s: %d.", reason, count)
        then, now = _hooks(trained.origin), _hooks(data_origin(reader))
        given = options.hook_params or {}
        params = parse_params("--hook-params", given) if isinstance(given, str) else given
        name, digest, _ = now[-1]
        same = {(name, digest), (name, released_hook_digest(options.hook))}
        if then and not any(one[:2] in same and are_same(one[2], params) for one in then):
            log.warning(
                "The training data was made by %s, and this data by %s. The results are wrong if "
                "the two prepare a record differently.",
                *(_describe(then[-1]), _describe(now[-1])),
            )
        yield reader


def _shaping_options(trained: Card) -> dict[str, Any]:
    """Return the options of the training data's conversion that decide how values are stored."""
    made = [one["options"] for dataset in trained.origin for one in dataset["conversions"]]
    return {name: made[-1][name] for name in _SHAPING_OPTIONS if made and name in made[-1]}


def _shared_folder(options: InferenceOptions) -> str:
    """Return a folder that the job's executors must be able to reach in any case."""
    output = getattr(options, "output", None)
    if output is not None and not os.fspath(output).startswith("odps://"):
        return storage.parent(storage.normalize(output))
    return storage.parent(str(options.checkpoint))


def _hooks(origin: list[dict[str, Any]]) -> list[tuple[str, str, Any]]:
    hooks = (made["hook"] for dataset in origin for made in dataset["conversions"])
    return [(hook["name"], hook["digest"], hook["parameters"]) for hook in hooks if hook]


def _describe(hook: tuple[str, str, Any]) -> str:
    name, digest, parameters = hook
    return f"{name} ({digest[:12]})" + (
        f" with {describe_values(parameters)}" if parameters else ""
    )
