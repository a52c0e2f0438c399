"""Finds a process's rank in the variables that launchers set."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from readers.errors import UsageError

# A launcher that runs inside another comes before it, as torchrun does inside Slurm.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_REMEDY = (
    "Iterate after torch.distributed.init_process_group(), or give TaskDataset rank and world_size."
)


class RankPlace(NamedTuple):
    """A process's rank among those that share an epoch. None is a rank that nothing tells."""

    rank: int | None
    world_size: int

    def known_rank(self) -> int:
        """Return the rank, or raise `UsageError` if it is unknown."""
        if self.rank is None:
            raise UsageError(
                f"The launcher's variables say that there are {self.world_size} ranks, but not "
                f"which one this process is, so ranks would read the same records. {_REMEDY}"
            )
        return self.rank


def given_placement(rank: int | None, world_size: int | None) -> RankPlace | None:
    """Check the `rank` and `world_size` arguments. Return None if neither was given."""
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise UsageError(
            f"Give both rank and world_size, with 0 <= rank < world_size; got {rank}, {world_size}."
        )
    return RankPlace(rank, world_size)


def launched_placement(environment: Mapping[str, str]) -> RankPlace:
    """Read the variables of torchrun, Lightning, horovodrun, MPI or Slurm."""

    def number(name: str) -> int | None:
        if (text := environment.get(name, "").strip()) and not text.isdecimal():
            raise UsageError(f"The variable {name} must be a whole number, and is {text!r}.")
        return int(text) if text else None

    pairs = [
        (number(rank), number(size))
        for rank, size in _VARIABLES
        if not (rank == "SLURM_PROCID" and _is_slurm_shell(environment))
    ]
    sizes = [size for _, size in pairs if size]
    if not sizes:
        if any(rank for rank, _ in pairs):
            raise UsageError(f"The launcher's variables give a rank but no world size. {_REMEDY}")
        return RankPlace(0, 1)
    size = sizes[0]
    ranks = [number("RANK"), *(rank for rank, own_size in pairs if own_size == size)]
    # Lightning sets no RANK, and doesn't say how many processes the earlier nodes have.
    if number("NODE_RANK") == 0 or number("LOCAL_WORLD_SIZE") == size:
        ranks.append(number("LOCAL_RANK"))
    rank = 0 if size == 1 else next((one for one in ranks if one is not None), None)
    if rank is not None and rank >= size:
        raise UsageError(f"The launcher's variables give rank {rank} of only {size}. {_REMEDY}")
    return RankPlace(rank, size)


def _is_slurm_shell(environment: Mapping[str, str]) -> bool:
    """Return True in a batch script or a terminal, which has a job's variables yet runs alone."""
    in_script = "SLURM_JOB_ID" in environment and not any(
        name in environment for name in ("SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS")
    )
    is_first = environment.get("SLURM_PROCID", "0") == "0"
    return is_first and (in_script or "SLURM_PTY_PORT" in environment)
