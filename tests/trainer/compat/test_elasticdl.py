"""Files of ElasticDL's model zoo, unchanged, with ElasticDL's command lines."""

import importlib.util
import re
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import trainer
from readers.errors import DataprepError
from readers.recordio import Writer
from tests import commands
from tests.odps.projects import server  # noqa: F401
from tests.odps.server import ACCESS_ID, PROJECT, SECRET
from tests.readers.examples import protos
from tests.test_docs import ROOT, blocks
from tests.trainer.runs import stored, variant, write_shards

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def zoo(shared_data):
    return lambda generation, file="": (
        shared_data / "elasticdl-zoo" / generation / "model_zoo" / file
    )


def write_records(folder, records):
    folder.mkdir()
    with Writer(str(folder / "data-00000")) as writer:
        for record in records:
            writer.write(record)
    return folder


def accuracy_of(predictions, labels):
    return np.mean(np.argmax(pq.read_table(predictions)["prediction"].to_pylist(), 1) == labels)


@pytest.mark.system
@pytest.mark.parametrize(
    ("generation", "package", "flags"),
    [
        (
            "2019",
            "mnist_functional_api",
            "training_data_dir evaluation_data_dir prediction_data_dir",
        ),
        ("last", "mnist", "training_data validation_data prediction_data"),
    ],
)
def test_mnist_converts_trains_evaluates_and_predicts(
    tmp_path, shared_data, zoo, generation, package, flags
):
    file = zoo(generation, f"{package}/mnist_functional_api.py")
    tars = {side: shared_data / "real" / f"mnist-{side}.tar.gz" for side in ("train", "test")}
    commands.succeed("convert", tars["train"], "train", "--hook", file, "--flat", cwd=tmp_path)
    job = ["spark-submit", "--master", "local[2]", ROOT / "jobs" / "convert.py"]
    job += [f"--training_data_tar_file={tars['test']}", f"--model_file={file}", "--output_dir=test"]
    subprocess.run(job, cwd=tmp_path, check=True, timeout=200, capture_output=True)

    def run(command, *arguments):
        model = ["--model_def", f"{package}.mnist_functional_api.custom_model"]
        model += ["--model_zoo", zoo(generation), "--minibatch_size", 32]
        return commands.succeed(command, *model, *arguments, cwd=tmp_path)

    training, validation, prediction = (f"--{flag}" for flag in flags.split())
    # The moving statistics of the model's BatchNormalization need some 500 steps to settle.
    # The generations have the same layers, so only one of them is trained that long.
    epochs = 4 if generation == "last" else 1
    run("train", training, "train", "--num_epochs", epochs, "--output", "run")
    trained = ("--checkpoint_dir_for_init", "run")
    scored = run("evaluate", validation, "test", *trained)
    assert scored["records"] == 1000
    if generation == "last":
        assert scored["metrics"]["accuracy"] > 0.85
    run("predict", prediction, "test", *trained, "--output", "p.parquet", "--keys", "label")
    labels = np.ravel(pq.read_table(tmp_path / "p.parquet")["label"].to_pylist())
    assert accuracy_of(tmp_path / "p.parquet", labels) == pytest.approx(
        scored["metrics"]["accuracy"]
    )


@pytest.mark.system
@pytest.mark.parametrize(
    ("generation", "package", "variables"),
    [
        ("2019", "cifar10_functional_api", "ODPS_PROJECT_NAME ODPS_ACCESS_ID ODPS_ACCESS_KEY"),
        ("last", "cifar10", "MAXCOMPUTE_PROJECT MAXCOMPUTE_AK MAXCOMPUTE_SK"),
    ],
)
def test_cifar_predicts_into_odps_through_its_own_processor(
    tmp_path,
    zoo,
    server,  # noqa: F811
    monkeypatch,
    generation,
    package,
    variables,
):
    for name, value in zip(variables.split(), (PROJECT, ACCESS_ID, SECRET), strict=True):
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MAXCOMPUTE_ENDPOINT", server.environment["ODPS_ENDPOINT"])
    images, labels = np.random.default_rng(0).uniform(0, 255, (40, 3072)), np.arange(40) % 10
    pairs = zip(images.tolist(), labels.tolist(), strict=True)
    data = write_records(
        tmp_path / "data", (protos.serialize(image=x, label=[y]) for x, y in pairs)
    )
    job = zoo(generation, f"{package}/cifar10_functional_api.py"), tmp_path / "run", data
    options = {"model_zoo": zoo(generation), "batch_size": 16}

    assert trainer.train(job[0], data, job[1], **options).records == 40
    scored = trainer.evaluate(*job, **options)
    trainer.predict(*job, tmp_path / "p.parquet", **options)
    assert accuracy_of(tmp_path / "p.parquet", labels) == pytest.approx(scored.metrics["accuracy"])
    trainer.predict(*job, **options)
    written = server.rows(f"odps://{PROJECT}/cifar10_prediction_outputs", "worker=0")
    expected = pq.read_table(tmp_path / "p.parquet")["prediction"].to_pylist()
    np.testing.assert_allclose([list(row.values()) for row in written], expected, rtol=1e-6)


def test_iris_gets_its_table_as_strings(tmp_path, zoo, server):  # noqa: F811
    from sklearn.datasets import load_iris

    features, labels = load_iris(return_X_y=True)
    rows = pa.table({**{f"x{n}": column for n, column in enumerate(features.T)}, "class": labels})
    types = {**dict.fromkeys(rows.column_names, "double"), "class": "bigint"}
    url = server.create(types, {"ds=20240301": rows}, keys={"ds": "string"})
    model = zoo("last", "odps_iris_dnn_model/odps_iris_dnn_model.py")
    trainer.train(model, url, tmp_path / "run", epochs=12, batch_size=8)
    accuracy = trainer.evaluate(model, tmp_path / "run", url).metrics["accuracy"]
    trainer.predict(model, tmp_path / "run", url, tmp_path / "p.parquet")
    assert accuracy_of(tmp_path / "p.parquet", labels) == pytest.approx(accuracy)
    assert accuracy > 0.6


@pytest.mark.parametrize(
    ("generation", "name", "line", "edit"),
    [
        ("2019", "deepfm_edl_embedding", "K.sum(", "keras.ops"),
        ("last", "deepfm_edl_embedding", "K.sum(", "keras.ops"),
        ("last", "deepfm_functional_api", "K.sum(", "keras.ops"),
        ("last", "heart_functional_api", "import feature_column", "StringLookup"),
    ],
)
def test_what_keras_3_removed_is_named_with_its_line(tmp_path, zoo, generation, name, line, edit):
    file = zoo(generation, f"{name}/{name}.py")
    data = write_records(tmp_path / "data", [protos.serialize(feature=[1] * 10, label=[1])])
    with pytest.raises(DataprepError, match=edit) as failure:
        trainer.train(file, data, tmp_path / "run")
    number = int(re.search(rf"{name}\.py\W+(?:line )?(\d+)", str(failure.value))[1])
    assert line in file.read_text().splitlines()[number - 1]
    assert importlib.util.find_spec("elasticdl") is None


def test_the_edits_that_the_manual_gives_run():
    import keras

    edits = blocks(ROOT / "docs" / "migrating.md", "diff")
    assert len(edits) == 3
    for _, edit in edits:
        before, after = (re.sub(rf"(?m)^(\{sign}.*\n|.)", "", edit) for sign in "+-")
        imports = "import keras, tensorflow as tf, tensorflow.keras.backend as K\n"
        with pytest.raises((AttributeError, ValueError)):
            exec(imports + before, {})
        exec(imports + after, names := {})
        assert isinstance(names.get("model"), keras.Model) or "optimizer" in names


def test_a_files_own_reader_and_its_scheduler_of_steps_are_used(tmp_path):
    model = variant(
        tmp_path,
        """
        import recordio
        from elasticdl.python.data.reader.recordio_reader import RecordIODataReader
        from elasticdl.python.elasticdl.callbacks import LearningRateScheduler

        class FirstShard(RecordIODataReader):
            def create_shards(self):
                return dict([min(super().create_shards().items())])

        def custom_data_reader(data_origin, records_per_task=None, **options):
            return FirstShard(data_dir=data_origin)

        def callbacks():
            return [LearningRateScheduler(lambda step: step / 1024)]
        """,
    )
    data = write_shards(tmp_path / "data")
    result = trainer.train(model, data, tmp_path / "run", batch_size=8, saved_model=False)
    assert (result.records, result.steps) == (61, 8)
    assert 7 / 1024 in [one for one in stored(tmp_path / "run", "optimizer.npz") if not one.shape]
