"""Training with its data and all its folders in a store, and nothing on a shared disk."""

import io
import os
import subprocess

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

import dataprep
import trainer
from readers.errors import DataprepError
from readers.io import storage
from tests import commands
from tests.readers.io.stores.servers import seaweedfs
from tests.trainer.runs import (
    COUNTING,
    KEPT,
    SMALL_WINDOWS,
    assert_each_record_counted,
    flags,
    plan_faults,
    write_shards,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture
def data(tmp_path):
    return write_shards(tmp_path / "data")


def download(url, folder):
    for file in storage.walk(url):
        (copy := folder / file.path.removeprefix(f"{url}/")).parent.mkdir(0o777, True, True)
        copy.write_bytes(storage.read_bytes(file.path))
    return folder


def test_a_run_in_a_store_resumes_exports_predicts_and_starts_another(tmp_path, data, s3, plotting):
    import tensorflow as tf
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    source, output = f"{s3}/set", f"{s3}/run"
    dataprep.convert(data, source, records_per_file=40, workers=1)
    options = {**SMALL_WINDOWS, "checkpoint_steps": 4, "saved_model": True}
    options["model_params"] = plan_faults(tmp_path / "faults", "7-0-raise")
    options["tensorboard_log_dir"] = f"{s3}/board"
    with pytest.raises(DataprepError, match="planned for step 7"):
        trainer.train(COUNTING, source, output, **options)
    result = trainer.train(COUNTING, source, output, **options)
    assert (result.resumed_from_step, result.model) == (4, f"{output}/model.keras")
    assert_each_record_counted(output, epochs=1)

    copy = download(output, tmp_path / "copy")
    assert sorted(set(os.listdir(copy)) - {".dataprep-run"}) == [
        *("checkpoints", "history.json", "history.png", "model.json", "model.keras", "saved_model")
    ]
    events = EventAccumulator(str(download(f"{s3}/board", tmp_path / "board") / "train")).Reload()
    assert [event.step for event in events.Tensors("loss")] == [result.steps]
    trainer.predict(
        COUNTING, output, source, f"{s3}/p.parquet", model_params=options["model_params"]
    )
    predicted = pq.read_table(io.BytesIO(storage.read_bytes(f"{s3}/p.parquet")))
    np.testing.assert_array_equal(predicted["count"], KEPT)
    features = {"id": tf.range(100, dtype=tf.int64), "x": tf.zeros((100, 3))}
    served = tf.saved_model.load(copy / "saved_model")
    np.testing.assert_array_equal(served.serve(features)["count"], KEPT)

    checkpoint = storage.expand(f"{output}/checkpoints/*")[-1]
    trainer.train(COUNTING, source, tmp_path / "next", init_from=checkpoint, **SMALL_WINDOWS)
    assert_each_record_counted(tmp_path / "next", epochs=2)


@pytest.mark.system
def test_a_job_that_comes_back_after_another_took_over_changes_nothing(tmp_path, data):
    """One process is frozen past its lease. Parameter servers finish its run, and it thaws."""
    (tmp_path / "store").mkdir()
    with seaweedfs(tmp_path / "store") as bucket:
        output = f"{bucket}/run"
        options = {**SMALL_WINDOWS, "epochs": 2, "checkpoint_steps": 2}
        options["model_params"] = plan_faults(tmp_path / "faults", "5-0-freeze")
        command = ["train", *flags(model=COUNTING, data=data, output=output, **options)]
        with psutil.Popen(["dataprep", *command], stderr=subprocess.PIPE, text=True) as frozen:
            try:
                assert os.WIFSTOPPED(os.waitpid(frozen.pid, os.WUNTRACED)[1])
                result = commands.succeed(*command, "--strategy=ps", timeout=600)
                finished = storage.walk(output)
                frozen.resume()
                assert "Another job is writing" in frozen.communicate(timeout=200)[1]
            finally:
                if frozen.poll() is None:
                    frozen.kill()
        assert (frozen.returncode, result["resumed_from_step"]) == (1, 4)
        assert storage.walk(output) == finished
        assert_each_record_counted(output, epochs=2)
