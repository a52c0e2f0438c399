import decimal
import io
import math
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import dataprep
from dataprep import passes
from readers import DataprepError, tfrecord
from tests.readers.examples.protos import serialize
from tests.readers.examples.test_sequences import sequence


def converted(folder, columns, **options):
    pq.write_table(pa.table(columns), folder / "in.parquet")
    dataprep.convert(folder / "in.parquet", folder / "out", workers=1, **options)
    return folder / "out"


def foreign(path, records):
    with tfrecord.Writer(str(path)) as writer:
        for record in records:
            writer.write(record)
    return path


def test_each_kind_of_feature_is_described(tmp_path):
    columns = {
        "count": [5, None, -1, 5],
        "score": [0.5, math.nan, math.inf, 1.5],
        "exact": [0.1, 0.1, 0.1, 1e300],
        "word": ["é", "", "é", None],
        "items": [[10, None], [], None, [20, 30, 30]],
        "price": [decimal.Decimal("1.50")] * 3 + [decimal.Decimal("5.50")],
        "when": pa.array([0, 1000, 2000, 10**15], pa.timestamp("ms", "UTC")),
        "inner": [{"flag": True}, {"flag": None}, None, {"flag": False}],
        "never": pa.nulls(4, pa.int32()),
    }
    dataset = converted(tmp_path, columns, exact=["exact"], records_per_file=3)
    found = dataprep.stats(dataset)
    features = found.features
    assert list(features) == [name.replace("inner", "inner.flag") for name in columns]
    assert [(s.records, s.size) for s in found.shards] == [
        (records, file.stat().st_size)
        for records, file in zip((3, 1), sorted((dataset / "data").iterdir()), strict=True)
    ]

    count = features["count"]
    assert (count.type, count.present, count.distinct) == ("int64", 3, 2)
    assert (count.values.min, count.values.max, count.values.mean) == (-1, 5, pytest.approx(3))
    assert count.values.bins == [1, 0, 0, 0, 0, 0, 2]
    assert count.top == [(5, 2), (-1, 1)]
    score = features["score"]
    assert (score.nan, score.infinite, score.values.mean, score.values.std) == (1, 1, 1.0, 0.5)
    assert (features["exact"].values.min, features["exact"].values.max) == (0.1, 1e300)
    assert features["word"].top == [("é", 2), ("", 1)]
    assert (features["word"].sizes.min, features["word"].sizes.max) == (0, 2)
    items = features["items"]
    assert (items.present, items.lengths.min, items.lengths.max, items.null_items) == (3, 0, 3, 1)
    assert (items.values.min, items.values.mean) == (10, pytest.approx(22.5))
    assert (features["price"].top[0], features["price"].values.mean) == (("1.50", 3), 2.5)
    when = features["when"].values
    assert (when.min, when.max) == ("1970-01-01T00:00:00Z", "33658-09-27T01:46:40Z")
    assert features["inner.flag"].top == [(True, 1), (False, 1)]
    assert (features["never"].type, features["never"].present) == ("int32", 0)

    source = dataprep.stats(tmp_path / "in.parquet").features
    assert {n: (f.type, f.present, repr(f.top)) for n, f in source.items()} == {
        n: (f.type, f.present, repr(f.top)) for n, f in features.items()
    }


def test_workers_give_the_result_of_one_process_and_estimates_say_so(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    users, labels = random.zipf(1.1, 30_000) % 10**9, random.integers(0, 3, 30_000)
    columns = {"id": np.arange(30_000), "user": users, "kind": labels}
    dataset = converted(tmp_path, columns, split="train=0.8,val=0.2", split_key="id")
    monkeypatch.setattr(passes, "GROUP_BYTES", 100_000)
    steps = []
    found = dataprep.stats(dataset, label="kind", workers=2, progress=steps.append)
    assert len(steps) > 2
    assert steps[-1][1:3] == (30_000, 30_000)
    assert found == dataprep.stats(dataset, label="kind", workers=1)

    assert [one.count for one in found.classes] == np.bincount(labels).tolist()
    assert sum(one.splits["val"] for one in found.classes) == found.splits["val"] > 0
    assert (found.features["id"].distinct, found.features["id"].top) == (None, [])
    user, truth = found.features["user"], Counter(users.tolist())
    assert user.top_error > 0
    assert [value for value, _ in user.top[:5]] == [value for value, _ in truth.most_common(5)]
    assert all(0 <= truth[value] - count <= user.top_error for value, count in user.top)
    with pytest.raises(DataprepError, match=r"no feature 'knid'.*id, user, kind"):
        dataprep.stats(dataset, label="knid")


def test_flights_have_their_published_figures(shared_data):
    options = {"columns": ["dep_delay", "distance", "tailnum"]}
    found = dataprep.stats(shared_data / "real/flights.csv.gz", workers=1, reader_options=options)
    delay, distance, tailnum = found.features.values()
    assert (found.records - delay.present, found.records - tailnum.present) == (8_255, 2_512)
    assert round(delay.values.mean * delay.present) == 4_152_200
    assert round(distance.values.mean * found.records) == 350_217_607


def test_foreign_files_need_no_schema(tmp_path):
    foreign(tmp_path / "a.tfrecord", [serialize(label=[b"cat"], x=[1], y=None)] * 2)
    foreign(tmp_path / "b.tfrecord", [serialize(label=[b"\xff"], x=[2, 3], y=[0.1])])
    found = dataprep.stats(tmp_path)
    assert [(one.name, one.count) for one in found.classes] == [("\\xff", 1), ("cat", 2)]
    assert (found.features["x"].type, found.features["x"].lengths.max) == ("int64[?]", 2)
    assert (found.features["y"].present, found.features["y"].top) == (1, [(0.1, 1)])

    foreign(tmp_path / "c.tfrecord", [serialize(z=[1]), serialize(z=[b"1"])])
    with pytest.raises(DataprepError, match=r"c\.tfrecord, record 1: Feature 'z' is int64"):
        dataprep.stats(tmp_path)


def test_feature_lists_are_described_by_their_values_and_steps(tmp_path):
    records = [sequence({"label": [1]}, x=[[1, 2], [3]]), sequence({"label": [0]})]
    found = dataprep.stats(foreign(tmp_path / "a.tfrecord", records)).features
    assert (found["label"].present, found["x"].present, found["x"].values.mean) == (2, 1, 2)
    assert (found["x.row_lengths"].lengths.max, found["x.row_lengths"].values.mean) == (2, 1.5)


def test_what_is_not_described_is_said(tmp_path):
    found = dataprep.stats(foreign(tmp_path / "a.tfrecord", [b"plain text", b"more"]))
    assert (found.features, found.record_sizes.min, found.record_sizes.max) == ({}, 4, 10)
    assert "only their sizes" in found.notes[0]
    assert dataprep.stats(foreign(tmp_path / "c.tfrecord", [])).records == 0


def test_thumbnails_of_files_and_arrays(tmp_path):
    def saved(image, format):
        image.save(file := io.BytesIO(), format)
        return file.getvalue()

    photo = saved(Image.new("RGB", (600, 300), (255, 0, 0)), "JPEG")
    deep = saved(Image.fromarray(np.uint16([[20_000, 60_000] * 4] * 8)), "PNG")
    huge = saved(Image.new("1", (10_000, 10_000)), "PNG")
    files = [photo, deep, huge, deep[:45], b"no image"]
    records = [serialize(data=[file], label=[i]) for i, file in enumerate(files)]
    found = dataprep.stats(foreign(tmp_path / "a.tfrecord", records), thumbnails=9).thumbnails
    assert [(t.label, t.png is None) for t in found] == [
        *(("0", False), ("1", False), ("2", True), ("3", True))
    ]
    small, grey = (Image.open(io.BytesIO(t.png)) for t in found[:2])
    assert (small.size, found[0].width) == ((128, 64), 600)
    assert small.getpixel((5, 5))[:3] == pytest.approx((255, 0, 0), abs=3)
    assert np.asarray(grey)[0, :2].tolist() == [85, 255]

    channels_first = np.zeros((1, 3, 8, 10), np.float32)
    channels_first[:, 1] = 1
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(channels_first)
    (green,) = dataprep.stats(converted(tmp_path, {"x": column}), thumbnails=1).thumbnails
    assert Image.open(io.BytesIO(green.png)).getcolors() == [(80, (0, 255, 0))]
