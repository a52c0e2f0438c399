import inspect
import subprocess
import sys

import pytest
from click.testing import CliRunner

import trainer
from jobs.cli import main
from readers.errors import DataprepError
from readers.options import parse_params
from tests.trainer.runs import EXAMPLES, MODELS, REGRESSION
from trainer import api
from trainer.distribute.cluster import Cluster
from trainer.options import EvaluateOptions, PredictOptions, TrainOptions


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "--epochs must be a whole number, 1 or more; got 0"),
        ({"batch_size": 2.5}, "--batch-size"),
        ({"window_mb": float("nan")}, "--window-mb must be above 0"),
        ({"require": "val_auc=0.7"}, "--require takes a metric"),
        ({"class_weights": "balance"}, "--class-weights takes"),
        ({"master": "local[2]"}, "Add --engine spark"),
        ({"use_async": True}, "--use-async needs --strategy ps"),
        ({"model": "missing.py"}, "no such Python file"),
        ({"model_params": "units"}, "NAME=VALUE"),
        ({"model_params": "a=1;a=2"}, "each name once"),
    ],
)
def test_bad_options_are_refused_by_their_flag(options, message):
    with pytest.raises(DataprepError, match=message):
        TrainOptions(**{"model": REGRESSION, "output": "out", **options})


@pytest.mark.parametrize("separator", [";", ",", "; "])
def test_model_params_are_literals_or_text(separator):
    text = separator.join(["a=1", "b=(2, 3)", "c=relu", "d='007'", "e=false", "f=open('x')"])
    expected = {"a": 1, "b": (2, 3), "c": "relu", "d": "007", "e": False, "f": "open('x')"}
    assert parse_params("--model-params", text) == expected


@pytest.mark.parametrize(
    ("name", "options"),
    [("train", TrainOptions), ("evaluate", EvaluateOptions), ("predict", PredictOptions)],
)
def test_a_command_and_its_function_take_the_same_options(name, options):
    flags = {one.name for one in main.get_command(None, name).params}
    translated = {"model_def", "minibatch_size", "data_reader_params", "reader", "columns"}
    keywords = {*inspect.signature(getattr(api, name)).parameters, *options.__dataclass_fields__}
    python_only = {"options", "progress", "storage_options"}
    assert flags - translated - {"as_json", "debug"} == keywords - python_only


def test_kubernetes_spells_the_options_that_it_takes_over_as_train_does():
    train = {one.name: one for one in main.get_command(None, "train").params}
    submit = {one.name: one for one in main.get_command(None, "k8s").commands["submit"].params}
    for name in ("workers", "ps", "strategy"):
        assert {flag.replace("_", "-") for flag in submit[name].opts} == set(train[name].opts)
    assert tuple(submit["strategy"].type.choices) == tuple(train["strategy"].type.choices)
    assert submit["strategy"].default == TrainOptions.strategy
    # Any other flag that both had would never reach the pods.
    assert submit.keys() & train.keys() == {"workers", "ps", "strategy", "as_json", "debug"}


def test_elasticdls_flags_mean_ours(monkeypatch):
    calls = []
    monkeypatch.setattr(api, "train", lambda **given: calls.append(given) or api.TrainResult())
    monkeypatch.setattr("jobs.cli.command._log_to_stderr", lambda: None)
    arguments = (
        "train --model_def=models.regression.CustomModel --model_params=a=1 --output=o "
        "--training_data_dir=t --evaluation_data_dir=e --num_epochs=3 --records_per_task=9 "
        "--num_workers=4 --minibatch_size=16 --loss=l --optimizer=p --dataset_fn=d "
        "--eval_metrics_fn=m"
    )
    done = CliRunner().invoke(main, [*arguments.split(), "--model_zoo", str(MODELS.parent)])
    assert done.exit_code == 0, done.output
    del calls[0]["progress"]
    assert calls[0] == {
        "model": str(REGRESSION),
        "model_zoo": str(MODELS.parent),
        "custom_model": "CustomModel",
        "model_params": "a=1",
        "data": "t",
        "eval_data": "e",
        "output": "o",
        "epochs": 3,
        "records_per_task": 9,
        "workers": 4,
        "batch_size": 64,
        "reader_options": {},
        "loss": "l",
        "optimizer": "p",
        "dataset_fn": "d",
        "eval_metrics_fn": "m",
    }


@pytest.mark.parametrize(
    "text", ["{", "[1]", '{"cluster": {"worker": ["a:1"]}, "task": {"type": "worker", "index": 1}}']
)
def test_a_broken_tf_config_is_named(monkeypatch, text):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(DataprepError, match="TF_CONFIG can't be used"):
        Cluster.from_environment()


def test_the_chief_has_rank_zero():
    addresses = {"worker": ["b:1", "c:1"], "chief": ["a:1"]}
    assert Cluster(addresses, "chief", 0).rank == 0
    assert Cluster(addresses, "worker", 1).rank == 2


def test_a_mode_equals_its_string():
    assert list(trainer.Mode) == ["training", "evaluation", "prediction"]


def test_launching_and_the_examples_hook_need_no_tensorflow():
    code = (
        "import runpy, sys, trainer, trainer.distribute.launch, dataprep.spark.engine; "
        "trainer.train; "
        "runpy.run_path(sys.argv[1]); assert not {'tensorflow', 'keras'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, EXAMPLES / "mnist.py"], check=True, timeout=120)
