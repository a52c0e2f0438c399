"""The example plugin, installed as a package of its own and found by its entry point."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from readers import DataprepError, open_reader
from readers.loading.access import RandomAccess
from readers.testing import check_reader
from tests import commands

EXAMPLES = Path(__file__).parents[2] / "examples"
ROWS = [{"id": n, "x": n % 10 / 4, "word": f"w{n % 3}", "y": n % 10} for n in range(2100)]
MODEL = """
import keras

loss = keras.losses.MeanSquaredError()

def custom_model():
    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])

def optimizer():
    return keras.optimizers.SGD(0.2)

def dataset_fn(dataset, mode):
    return dataset.map(lambda row: (row["x"][None], row["y"][None]))
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    # A copy, because the build leaves files in the folder that it builds.
    source = shutil.copytree(EXAMPLES / "sqlite_plugin", folder / "source")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    install = [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", folder / "site"]
    subprocess.run([*install, source], check=True, timeout=240)
    return str(folder / "site")


@pytest.fixture
def url(site, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", site, prepend=os.pathsep)
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.db")) as database, database:
        database.execute("CREATE TABLE sales (id INT, x REAL, word TEXT, y INT)")
        insert = "INSERT INTO sales (rowid, id, x, word, y) VALUES (:id * 3, :id, :x, :word, :y)"
        database.executemany(insert, ROWS)
        database.executescript("CREATE TABLE mixed (n INT); INSERT INTO mixed VALUES (1), (1.5)")
    return f"sqlite://{tmp_path}/shop.db?table=sales"


def test_it_conforms(url):
    check_reader(open_reader(url), expected=ROWS)
    with pytest.raises(DataprepError, match=r"'n' holds 1\.5 at rowid 2"):
        list(RandomAccess(url, table="mixed"))
    with pytest.raises(DataprepError, match="no table 'sale'"):
        open_reader(url, table="sale").metadata  # noqa: B018


def test_convert_uses_it(url, tmp_path):
    assert commands.succeed("convert", url, tmp_path / "out", "--workers", 2)["records"] == 2100
    assert list(RandomAccess(tmp_path / "out", decode=True)) == ROWS


@pytest.mark.slow
@pytest.mark.system
def test_train_uses_it(url, tmp_path):
    (tmp_path / "line.py").write_text(MODEL)
    model = ["--model", tmp_path / "line.py", "--batch-size", 20]
    result = commands.succeed("train", *model, "--data", url, "--output", tmp_path / "model")
    assert result["records"] == 2100
    assert result["metrics"]["loss"] < 1  # Predicting 0 would give 28.5.
