"""Stored weights go to the right layers from every kind of file, or the job stops."""

import json

import numpy as np
import pytest

from readers.errors import DataprepError

pytestmark = pytest.mark.slow

FILES = ("all.keras", "all.weights.h5", "checkpoint")


@pytest.fixture(autouse=True, scope="module")
def _frameworks():
    global keras, Embedding, load_weights
    import keras

    from trainer.layers import Embedding
    from trainer.model.weights import load_weights


def save(model, folder, listed=True):
    """Store the model in each of `FILES`."""
    from trainer.layers.rows import RowTrainer
    from trainer.model.variables import save_state
    from trainer.model.weights.files import checkpoint_layers

    model.save(folder / "all.keras")
    model.save_weights(folder / "all.weights.h5")
    (checkpoint := folder / "checkpoint").mkdir()
    save_state(model, checkpoint)
    RowTrainer(model).save(checkpoint)
    identity = {"layers": checkpoint_layers(model)} if listed else {}
    (checkpoint / "checkpoint.json").write_text(json.dumps({"state": {"identity": identity}}))
    return model


def tables(columns, named=True, join="add"):
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in columns.split()}
    rows = [
        keras.layers.Embedding(5, 2, name=f"{name}_table" if named else None)(ids)
        for name, ids in inputs.items()
    ]
    return keras.Model(inputs, keras.layers.Dense(1)(getattr(keras.layers, join)(rows)))


def table_of(model, column):
    return next(one for one in model.layers if one.weights and one.input.name == column).weights[0]


def assert_same_tables(model, stored, columns="user item"):
    for column in columns.split():
        np.testing.assert_array_equal(table_of(model, column), table_of(stored, column))


@pytest.mark.parametrize("named", [True, False], ids=["named", "unnamed"])
def test_tables_follow_their_features(tmp_path, named):
    stored = save(tables("user item", named), tmp_path)
    for file in FILES if named else ("all.keras", "checkpoint"):
        for columns, partly in [("item user", False), ("item user", True), ("ad user item", True)]:
            load_weights(model := tables(columns, named), str(tmp_path / file), partly=partly)
            assert_same_tables(model, stored)
            np.testing.assert_array_equal(model.weights[-2], stored.weights[-2])
        fresh = table_of(model := tables("user ad", named), "ad").numpy()
        load_weights(model, str(tmp_path / file), partly=True)
        assert_same_tables(model, stored, "user")
        np.testing.assert_array_equal(table_of(model, "ad"), fresh)
        with pytest.raises(DataprepError, match="nothing that fits"):
            load_weights(tables("ad user item", named), str(tmp_path / file))


def test_rows_without_a_vocabulary_follow_their_names(tmp_path):
    def build(names):
        ids = keras.Input((), dtype="int64")
        return keras.Model(ids, keras.layers.add([Embedding(1, name=name)(ids) for name in names]))

    stored = build("ui")
    for name, value in {"u": 1, "i": 2}.items():
        stored.get_layer(name).table.write(np.array([7]), np.array([[value]]))
    save(stored, tmp_path)
    for file in FILES:
        load_weights(model := build("aiu"), str(tmp_path / file), partly=True)
        assert [float(model.get_layer(name)([7])[0, 0]) for name in "ui"] == [1, 2]
        assert model.get_layer("a").row_count == 0


def test_layers_that_could_be_confused_stop_the_run(tmp_path):
    save(tables("user item", named=False), tmp_path, listed=False)
    for file in ("all.weights.h5", "checkpoint"):
        with pytest.raises(DataprepError, match="could be confused"):
            load_weights(tables("item user", named=False), str(tmp_path / file), partly=True)
    with pytest.raises(DataprepError, match="could be confused"):
        load_weights(tables("a b c", named=False), str(tmp_path / "all.keras"), partly=True)


def test_features_that_are_joined_in_another_order_stop_the_run(tmp_path):
    save(tables("user item", join="concatenate"), tmp_path)
    for file in ("all.keras", "checkpoint"):
        with pytest.raises(DataprepError, match="inputs user, item and now gets item, user"):
            load_weights(tables("item user", join="concatenate"), str(tmp_path / file))


def test_a_subclass_is_matched_by_its_attributes_and_keys(tmp_path):
    from trainer.model.layout import weighted_layers

    class Towers(keras.Model):
        def __init__(self, columns="ui", **options):
            super().__init__(**options)
            self.towers = {name: keras.layers.Dense(2) for name in columns}
            self.both = keras.layers.Bidirectional(keras.layers.GRU(1))
            self.mix = keras.layers.MultiHeadAttention(1, 2)

        def call(self, x):
            x = sum(tower(x) for tower in self.towers.values())
            return self.both(self.mix(x, x))

    x = np.float32([[[1, 2], [3, 4]]])
    expected = (stored := Towers())(x)
    save(stored, tmp_path)
    (tmp_path / "all.keras").rename(tmp_path / "model.keras")
    feeds = {entry.place: entry.feeds for entry in weighted_layers(stored).values()}
    for file in ("model.keras", "checkpoint"):
        (model := Towers("iu"))(x)
        load_weights(model, str(tmp_path / file), feeds)
        np.testing.assert_array_equal(model.towers["u"].kernel, stored.towers["u"].kernel)
        np.testing.assert_allclose(model(x), expected, atol=1e-6)


def test_a_backbone_loads_under_a_new_head(tmp_path, caplog):
    def backbone():
        layers = keras.layers.Dense(5), keras.layers.Dropout(0.1), keras.layers.Dense(4)
        return keras.Sequential([keras.Input((3,)), *layers])

    def with_head(units):
        return keras.Sequential([backbone(), keras.layers.Dense(units, name="head")], name="all")

    whole = save(with_head(10), tmp_path, listed=False)
    whole.layers[0].save_weights(tmp_path / "backbone.weights.h5")
    for file in (*FILES, "backbone.weights.h5"):
        caplog.clear()
        head = (model := with_head(2)).get_weights()[-2:]
        load_weights(model, str(tmp_path / file), partly=True)
        np.testing.assert_equal(model.get_weights(), [*whole.get_weights()[:-2], *head])
        assert "loaded 2 layers, and left out 1" in caplog.text and "head (4, 2)" in caplog.text
        other = keras.Sequential([keras.Input((7,)), keras.layers.Dense(1)])
        with pytest.raises(DataprepError, match="No layer fits"):
            load_weights(other, str(tmp_path / file), partly=True)
    x = keras.Input((3,))
    twice = keras.Model(x, backbone()(x) + backbone()(x))
    with pytest.raises(DataprepError, match="could be confused"):
        load_weights(twice, str(tmp_path / "backbone.weights.h5"), partly=True)
