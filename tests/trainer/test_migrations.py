"""What earlier releases stored gives the results that those releases gave."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import trainer
from readers.errors import DataprepError
from tests.trainer.runs import COUNTING, KEPT, stored
from trainer.store.card import VERSION, Card

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_each_released_card_opens_and_a_newer_one_is_refused(tmp_path):
    first = Card.beside(str(FIXTURES / "training-v1/output/model.keras"))
    assert first == Card(model_params={}, inputs=2)
    second = Card.beside(str(FIXTURES / "training-label-v2/run/model.keras"))
    assert (second.label, list(second.columns)) == ("fare", ["town", "km"])
    assert (second.model_params, second.stats["km"].max) == ({"units": 2}, 12)
    (tmp_path / "model.json").write_text(json.dumps({"version": VERSION + 1}))
    with pytest.raises(DataprepError, match="Upgrade dataprep"):
        Card.beside(str(tmp_path / "model.keras"))


@pytest.mark.slow
@pytest.mark.parametrize(("fixture", "step"), [("training-v1", 5), ("training-v2", 7)])
def test_a_released_checkpoint_is_continued_with_its_optimizer(tmp_path, fixture, step):
    run, data = FIXTURES / fixture / "output", FIXTURES / fixture / "data"
    result = trainer.train(COUNTING, data, tmp_path, continue_from=run, saved_model=False)
    assert result.steps == step + 3 == stored(tmp_path, "optimizer.npz")[0]
    before, after = (next(one for one in stored(o) if one.shape == (100,)) for o in (run, tmp_path))
    np.testing.assert_array_equal(after - before, KEPT)


@pytest.fixture(params=["training-label-v2", "training-label-v3"])
def labelled(request):
    return FIXTURES / request.param


@pytest.mark.slow
def test_a_released_model_is_continued_with_a_new_town(tmp_path, labelled):
    model = shutil.copy(labelled / "model.txt", tmp_path / "model.py")
    (tmp_path / "new.csv").write_text("town,km,fare\nNewtown,3.5,9.5\n")
    run, scores = tmp_path / "run", tmp_path / "p.csv"
    options = {"continue_from": labelled / "run", "saved_model": False}
    assert trainer.train(model, tmp_path / "new.csv", run, **options).steps == 3
    assert Card.of_run(str(run)).stats["town"].vocabulary[-1] == "Newtown"
    trainer.predict(model, run, labelled / "trips.csv", scores)
    # One step of Adam moves each weight by about 0.001.
    expected = np.loadtxt(labelled / "expected.csv", skiprows=1)
    np.testing.assert_allclose(np.loadtxt(scores, skiprows=1), expected, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["run", "run/checkpoints/step-000000002"])
def test_a_released_model_with_fitted_statistics_predicts_as_it_did(tmp_path, labelled, weights):
    model, scores = shutil.copy(labelled / "model.txt", tmp_path / "model.py"), tmp_path / "p.csv"
    trainer.predict(model, labelled / weights, labelled / "trips.csv", scores)
    expected = np.loadtxt(labelled / "expected.csv", skiprows=1)
    np.testing.assert_allclose(np.loadtxt(scores, skiprows=1), expected, atol=1e-6)
