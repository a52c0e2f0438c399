"""The steps between the tasks and the commit. Each `Stage` takes parts and gives parts.

To add a stage, write its class in a new module of this folder, and give it a line in `stages_for`.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable

from dataprep.conversion.job import Part
from dataprep.conversion.stages.base import Stage, StageContext, count_records
from dataprep.options import ConvertOptions


def stages_for(options: ConvertOptions) -> list[Stage]:
    """Build the stages that the options ask for, in the order in which they run."""
    stages = [
        options.dedup and _load("dedup:Dedup")(options.dedup, options.shuffle_memory),
        options.shuffle and _load("shuffling:Shuffle")(options.seed, options.shuffle_memory),
        _load("packing:Pack")(options.records_per_file, options.shard_size),
    ]
    return [stage for stage in stages if isinstance(stage, Stage)]


def _load(name: str) -> Callable[..., Stage]:
    """Import a stage only when it is used, since most jobs start faster without numpy."""
    return pkgutil.resolve_name(f"{__name__}.{name}")


def apply_stages(parts: list[Part], context: StageContext) -> tuple[list[Part], dict[str, int]]:
    """Pass the parts through all the job's stages.

    Returns:
        The parts that are the new shards, and how many records each stage removed, by the name
        of its class.
    """
    removed = {}
    for stage in stages_for(context.job.options) if parts else ():
        before, parts = count_records(parts), stage.apply(parts, context)
        removed[type(stage).__name__] = before - count_records(parts)
    return parts, removed
