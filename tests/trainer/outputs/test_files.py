import csv
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dataprep.runtime.userfile import load_user_file
from readers import DataprepError, open_reader
from trainer.data.sources import Selection
from trainer.outputs import Predicted, open_destination


def chunk(start, end):
    ids = np.arange(start, end)
    return Predicted(np.stack([ids / 2, -ids], 1).astype("f"), pa.record_batch({"id": ids}))


def write(path, *chunks, **options):
    with open_destination(path, **options) as destination:
        destination.write_part(0, chunks)
        return destination.commit([0])


def csv_rows(path, **options):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file, **options))


@pytest.mark.parametrize("name", ["p.parquet", "p.csv", "P.TSV"])
def test_parts_come_out_in_order_and_a_retry_replaces(tmp_path, name, monkeypatch):
    monkeypatch.setattr("dataprep.exporting.writer._ROW_GROUP_BYTES", 50)
    path = tmp_path / "new" / name
    with open_destination(path) as destination:
        parts = [(10, [chunk(7, 9)]), (0, [chunk(50, 70)]), (1, []), (2, [chunk(4, 7)])]
        for number, chunks in [*parts, (0, [chunk(0, 1), chunk(1, 4)])]:
            pickle.loads(pickle.dumps(destination)).write_part(number, chunks)
        assert not path.exists()
        assert destination.commit([10, 2, 1, 0]).records == 9
    assert list(path.parent.iterdir()) == [path]
    if name == "p.parquet":
        rows = [{"id": i, "prediction": [i / 2, -i]} for i in range(9)]
        assert pq.read_table(path).to_pylist() == rows
    else:
        header, *rows = csv_rows(path, delimiter="," if name == "p.csv" else "\t")
        assert header == ["id", "prediction_0", "prediction_1"]
        assert np.array(rows, float).tolist() == [[i, i / 2, -i] for i in range(9)]


def test_a_url_serves_as_well(tmp_path):
    import fsspec

    folder = f"memory://predictions/{tmp_path.name}"
    write(f"{folder}/p.parquet", chunk(0, 3))
    (file,) = fsspec.open_files(f"{folder}/**")
    with file as opened:
        assert pq.read_table(opened)["id"].to_pylist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("values", "row"),
    [
        (np.ones((1, 1), "f2"), {"prediction": 1}),
        (np.ones((1, 2, 2), "i"), {"prediction": [[1, 1], [1, 1]]}),
        ([np.ones(1)], {"prediction": 1}),
        ((np.ones(1), np.zeros(1)), {"prediction_0": 1, "prediction_1": 0}),
        ({"label": np.array([b"cat"], object), "p": np.ones(1)}, {"label": b"cat", "p": 1}),
    ],
)
def test_outputs_become_columns(tmp_path, values, row):
    write(tmp_path / "p.parquet", Predicted(values))
    assert pq.read_table(tmp_path / "p.parquet").to_pylist() == [row]


def test_no_predictions_make_an_empty_file(tmp_path):
    assert write(tmp_path / "p.parquet").records == write(tmp_path / "p.csv").records == 0
    assert pq.read_table(tmp_path / "p.parquet").num_rows == 0
    assert csv_rows(tmp_path / "p.csv") == [["prediction"]]


def test_a_file_is_replaced_only_on_request_and_only_by_a_whole_one(tmp_path):
    path = tmp_path / "p.csv"
    late = open_destination(path)
    late.write_part(0, [chunk(0, 1)])
    path.write_text("mine")
    with late, pytest.raises(DataprepError, match="--overwrite"):
        late.commit([0])
    with pytest.raises(DataprepError, match="--overwrite"):
        open_destination(path)
    with open_destination(path, overwrite=True) as failing:
        failing.write_part(0, [chunk(0, 1)])
        with pytest.raises(DataprepError, match="Part 1 of the predictions is missing"):
            failing.commit([0, 1])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
    write(path, chunk(0, 2), overwrite=True)
    assert len(csv_rows(path)) == 3


def test_a_worker_without_the_drivers_folder_fails_before_it_predicts(tmp_path):
    destination = open_destination(tmp_path / "driver" / "p.csv")
    shutil.rmtree(tmp_path / "driver")
    with pytest.raises(DataprepError, match="storage that all workers share"):
        destination.write_part(0, (pytest.fail("it predicted") for _ in range(1)))


def test_formulas_stay_text_and_are_counted(tmp_path, caplog):
    risky = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "'=1"]
    plain = ["007", "-5", "+4.5e3", "it's", "'quoted'", 'a,"b"\nc', "ünï", "a=b"]
    count = len(risky + plain)
    keys = pa.record_batch({"key": risky + plain, "=raw": [b"=x"] + [b"y"] * (count - 1)})
    written = write(tmp_path / "p.csv", Predicted(-np.ones(count), keys))
    header, *rows = csv_rows(tmp_path / "p.csv")
    assert header == ["key", "'=raw", "prediction"]
    assert [row[0] for row in rows] == [f"'{text}" for text in risky] + plain
    assert rows[0][1:] == ["'=x", "-1"]
    assert written.escaped == {"key": len(risky), "=raw": 2}
    assert "7 cells of column 'key'" in caplog.text
    write(tmp_path / "p.parquet", Predicted(-np.ones(count), keys))
    assert pq.read_table(tmp_path / "p.parquet")["key"].to_pylist() == risky + plain


@pytest.mark.parametrize(
    ("name", "chunks", "message"),
    [
        ("p.txt", [], "End it in .parquet"),
        ("p.csv", [Predicted(np.ones(1), pa.record_batch({"k": [b"\xff"]}))], "'k' holds bytes"),
        ("p.csv", [Predicted(np.ones(1), pa.record_batch({"k": [[1]]}))], "'k' .* doesn't fit CSV"),
        ("p.csv", [Predicted(np.ones((1, 200, 200)))], "at most 16,384"),
        (
            "p.csv",
            [Predicted(np.ones(2), pa.record_batch({"k": [1]}))],
            "k has 1, prediction has 2",
        ),
        ("p.csv", [Predicted({"k": np.ones(1)}, pa.record_batch({"k": [1]}))], "named 'k'"),
        ("p.csv", [Predicted(np.float32(1))], "one value for a whole batch"),
        ("p.parquet", [Predicted(np.ones((1, 2))), Predicted(np.ones((1, 3)))], "one shape"),
    ],
)
def test_what_cannot_be_written_is_explained_and_leaves_nothing(tmp_path, name, chunks, message):
    with pytest.raises(DataprepError, match=message):
        write(tmp_path / name, *chunks)
    assert not list(tmp_path.iterdir())


def test_keys_come_from_rows_and_from_examples(tmp_path):
    import dataprep

    rows = pa.table({"id": [3, 4], "x": [0.5, 1.5], "name": ["a", None]})
    pq.write_table(rows, tmp_path / "rows.parquet")
    dataprep.convert(tmp_path / "rows.parquet", tmp_path / "examples", workers=1)
    for source in ("rows.parquet", "examples"):
        reader = open_reader(tmp_path / source)
        keys = pickle.loads(pickle.dumps(Selection(reader, ["name", "id"])))
        (batch,) = reader.read_batches(reader.tasks()[0])
        assert keys.of(batch).to_pydict() == {"name": ["a", None], "id": [3, 4]}
        with pytest.raises(DataprepError, match="no column 'nope'"):
            Selection(reader, ["nope"])


PROCESSOR = """
calls = []

class PredictionOutputsProcessor:
    def process(self, predictions, worker_id):
        calls.append((predictions.tolist(), 6 // worker_id))
"""


def test_the_processor_gets_each_batch_and_its_errors_show_the_users_line(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "model.py").write_text(PROCESSOR)
    module = load_user_file(tmp_path / "model.py")
    destination = open_destination(None, processor=module.PredictionOutputsProcessor)
    copy = pickle.loads(pickle.dumps(destination))
    assert copy.write_part(0, [Predicted(np.ones(2)), Predicted(np.zeros(1))], worker_id=3) == 3
    assert module.calls == [([1, 1], 2), ([0], 2)]
    with pytest.raises(DataprepError, match=r"(?s)model\.py\", line 6.*ZeroDivisionError"):
        copy.write_part(1, [Predicted(np.ones(2))])
    with pytest.raises(DataprepError, match="nowhere to go"):
        open_destination(None)


def test_destinations_need_no_tensorflow():
    code = "import sys, trainer.outputs; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
