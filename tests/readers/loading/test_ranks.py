import pytest

from readers import DataprepError
from readers.loading.ranks import launched_placement


def placement(text):
    return launched_placement(dict(pair.split("=") for pair in text.split()))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1)),
        ("RANK=2 WORLD_SIZE=4 LOCAL_RANK=0 SLURM_PROCID=1 SLURM_NTASKS=2", (2, 4)),
        ("WORLD_SIZE=2 NODE_RANK=0 LOCAL_RANK=1", (1, 2)),
        ("WORLD_SIZE=4 NODE_RANK=1 LOCAL_RANK=1", (None, 4)),
        ("WORLD_SIZE=4 SLURM_PROCID=1 SLURM_NTASKS=2", (None, 4)),
        ("WORLD_SIZE=4 SLURM_PROCID=3 SLURM_NTASKS=4", (3, 4)),
        ("HOROVOD_RANK=1 HOROVOD_SIZE=3", (1, 3)),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3", (1, 3)),
        ("SLURM_JOB_ID=9 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=2", (0, 2)),
        ("SLURM_JOB_ID=9 SLURM_PROCID=0 SLURM_NTASKS=8", (0, 1)),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=4000", (0, 1)),
    ],
)
def test_each_launcher_gives_the_rank(variables, expected):
    assert placement(variables) == expected


@pytest.mark.parametrize("variables", ["RANK=1", "RANK=2 WORLD_SIZE=2", "WORLD_SIZE=two"])
def test_variables_that_make_no_sense_are_refused(variables):
    with pytest.raises(DataprepError, match="variable"):
        placement(variables)
