"""The records that training gets under Lightning, Accelerate and Trainer, on two processes."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest

import dataprep

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

# A rank has 21 batches of 5, which two workers can't share evenly.
RECORDS = list(range(210))
WORKERS = ["none", "forked", "spawned"]


def launch(tmp_path_factory, framework):
    folder = tmp_path_factory.mktemp(framework)
    dataprep.convert(pa.table({"id": RECORDS}), folder / "ids", workers=1)
    variables = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, Path(__file__).with_name("frameworks.py"), framework]
    subprocess.run(command, cwd=folder, env=os.environ | variables, check=True, timeout=560)
    return folder


@pytest.fixture(scope="module")
def lightning(tmp_path_factory):
    return launch(tmp_path_factory, "lightning")


@pytest.fixture(scope="module")
def accelerate(tmp_path_factory):
    return launch(tmp_path_factory, "accelerate")


def steps(folder, run):
    """Return each rank's list of [epoch, ids]."""
    files = sorted(folder.glob(f"{run}.*.jsonl"))
    return [list(map(json.loads, file.read_text().splitlines())) for file in files]


def records(ranks, epoch):
    return [n for at, ids in itertools.chain(*ranks) if at == epoch for n in ids]


def batches(ranks, start=0):
    return [[ids for _, ids in rank[start:]] for rank in ranks]


def assert_two_whole_epochs(ranks):
    assert [len(rank) for rank in ranks] == [42, 42]
    assert sorted(records(ranks, 0)) == sorted(records(ranks, 1)) == RECORDS
    assert records(ranks, 0) != records(ranks, 1)


@pytest.mark.parametrize("run", [*(f"plain-{name}" for name in WORKERS), "whole"])
def test_lightning_gets_each_record_once_in_each_epoch(lightning, run):
    assert_two_whole_epochs(steps(lightning, run))


@pytest.mark.parametrize(
    ("run", "step"),
    [
        ("at-step-7", 7),
        ("at-step-21", 21),
        ("at-step-30", 30),
        ("in-step", 9),
        ("at-epoch-end", 21),
        ("plain-resumed", 21),
        ("after-max-steps", 7),
    ],
)
def test_a_resumed_lightning_run_ends_with_the_undisturbed_weights(lightning, run, step):
    assert batches(steps(lightning, run)) == batches(steps(lightning, "whole"), step)
    assert (lightning / f"{run}.weights").read_text() == (lightning / "whole.weights").read_text()


def test_an_epoch_that_lightning_limits_ends_at_the_limit(lightning):
    limited = steps(lightning, "limited")
    assert steps(lightning, "at-limit") == [rank[4:] for rank in limited]
    (alone,) = steps(lightning, "limited-on-one")
    assert [epoch for epoch, _ in alone] == [0, 1, 1, 1, 1]
    assert alone[1:] == limited[0][4:]


def test_a_lightning_checkpoint_of_two_ranks_resumes_on_three(lightning):
    before, after = [rank[:12] for rank in steps(lightning, "whole")], steps(lightning, "on-three")
    assert len(after) == 3
    assert sorted(records(before + after, 0)) == sorted(records(after, 1)) == RECORDS


@pytest.mark.parametrize(
    "run",
    [f"{kind}-{name}" for kind in ("prepared", "trainer") for name in WORKERS]
    + ["undispatched", "unprepared", "own-loader"],
)
def test_accelerate_gets_each_record_once_in_each_epoch(accelerate, run):
    assert_two_whole_epochs(steps(accelerate, run))


def test_a_prepared_loader_resumes_with_the_very_batches(accelerate):
    assert steps(accelerate, "tracked") == steps(accelerate, "prepared-forked")


@pytest.mark.parametrize(
    ("whole", "resumed"),
    [("trainer-forked", "trainer-resumed"), ("own-loader", "own-loader-resumed")],
)
def test_trainer_resumes_with_the_very_batches(accelerate, whole, resumed):
    assert batches(steps(accelerate, resumed)) == batches(steps(accelerate, whole), 25)
