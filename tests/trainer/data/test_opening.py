"""Scoring raw data with a hook, against what a released model.json says of the training data."""

import json
import shutil
from pathlib import Path

import pytest

from readers.inventory.split_folders import mixed_splits
from readers.redaction import are_same
from tests.archives import write_tar
from trainer.data.opening import scored_source
from trainer.migrations import upgrade_model_params
from trainer.options import EvaluateOptions, PredictOptions
from trainer.store.card import Card

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.mark.parametrize(("password", "warns"), [("SEKRET-2", False), ("SEKRET-0", True)])
def test_a_changed_hook_parameter_is_noticed_and_not_shown(tmp_path, caplog, password, warns):
    (made,) = json.loads((FIXTURES / "secrets-v2/dataset/manifest.json").read_text())["conversions"]
    stored = json.loads((FIXTURES / "training-v2/output/model.json").read_text())
    stored["origin"][0]["conversions"] = [made["origin"]]
    (tmp_path / "model.json").write_text(json.dumps(stored))
    card = Card.beside(weights := f"{tmp_path}/model.keras")
    hook = shutil.copy(FIXTURES / "secrets-v2/hook.txt", tmp_path / "hook.py")
    params = f"scale=2;authToken=SEKRET-1;login=('bob','{password}')"
    options = EvaluateOptions(model=hook, checkpoint=weights, hook=hook, hook_params=params)
    with scored_source(write_tar(tmp_path / "in.tar", [("1", b"1")]), options, card, None):
        assert ("The training data was made by" in caplog.text) == warns
    assert "SEKRET" not in caplog.text + str(card)


@pytest.mark.parametrize(
    ("kind", "reading", "is_merged"),
    [
        (PredictOptions, {}, True),
        (EvaluateOptions, {"split": "all"}, True),
        (EvaluateOptions, {}, False),
    ],
)
def test_a_hook_keeps_the_order_of_a_source_with_splits(tmp_path, kind, reading, is_merged):
    names = ["test/a", "train/b", "test/c"]
    tar = write_tar(tmp_path / "in.tar", [(name, name.encode()) for name in names])
    card = Card.beside(weights := f"{FIXTURES}/training-v2/output/model.keras")
    (hook := tmp_path / "hook.py").write_text("def prepare_data(file, name): return file.read()")
    options = kind(model=hook, checkpoint=weights, hook=hook, reader_options=reading)
    with scored_source(tar, options, card, None) as reader:
        records = [one.decode() for task in reader.tasks() for one in reader.read_records(task)]
        assert (records == names, not mixed_splits(reader)) == (is_merged, is_merged)


def test_a_released_checkpoints_model_parameters_still_compare():
    stored = upgrade_model_params("{'hub': 'SEKRET', 'units': (2, 3)}")
    assert are_same(stored, {"units": (2, 3), "hub": "SEKRET"})
    assert not are_same(stored, {"units": (2, 3), "hub": "other"})
