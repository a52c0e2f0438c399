"""The three forms of a hook, on each kind of source, and its parameters."""

import itertools
import os

import numpy as np
import pandas as pd
import pytest

import dataprep
from dataprep.hooked import hooked_reader
from readers import DataprepError, Feature, open_reader
from readers.examples import decode_record
from tests import commands
from tests.archives import write_tar
from tests.stored import examples_of, manifest_of, read_all, records_of, tree

PACK = """
    def prepare_stream(inputs, size=10, bad=()):
        pack = []
        for row in inputs:
            pack.append(row["id"])
            if len(pack) == size:
                yield packed(pack, bad)
                pack = []
        if pack:
            yield packed(pack, bad)

    def packed(ids, bad):
        if set(ids) & set(bad):
            raise ValueError("a bad pack")
        return {"ids": ids}
"""


def packed_ids(dataset, split=None):
    return [one for example in examples_of(dataset, split) for one in example["ids"]]


def rejected_names(dataset):
    return [os.path.basename(entry["name"]) for entry in open_reader(dataset).rejected()]


def test_parameters_reach_the_hook_and_tell_jobs_apart(parquet, out, hook_file):
    hook = hook_file("""
        def prepare_data(row, add, tag="none"):
            if row["id"] == 0 and flag("stop"):
                raise ValueError("stopped")
            return {"id": row["id"] + add, "tag": tag}
    """)
    table = parquet({"id": range(5)})
    (stop := table.with_name("stop")).touch()
    with pytest.raises(DataprepError, match="stopped"):
        dataprep.convert(table, out, hook=hook, hook_params="add=100")
    stop.unlink()
    dataprep.convert(table, out, hook=hook, hook_params="add=10;tag=a b", overwrite=True)
    assert examples_of(out) == [{"id": [10 + i], "tag": [b"a b"]} for i in range(5)]


@pytest.mark.parametrize(
    ("params", "message"),
    [({}, "missing a required argument: 'add'"), ({"add": 1, "sub": 1}, "unexpected keyword.*sub")],
)
def test_wrong_parameters_stop_even_a_skipping_job(parquet, out, params, message):
    with pytest.raises(DataprepError, match=f"--hook-params.*{message}"):
        dataprep.convert(
            parquet({"id": [1]}),
            out,
            hook=lambda row, add: row,
            hook_params=params,
            on_error="skip",
        )


def test_a_stream_that_packs_drops_nothing(parquet, out, hook_file):
    result = dataprep.convert(parquet({"id": range(105)}), out, hook=hook_file(PACK))
    assert [e["ids"] for e in examples_of(out)] == [
        list(range(first, min(first + 10, 105))) for first in range(0, 105, 10)
    ]
    assert (result.records, result.converted, result.dropped) == (11, 105, 0)


def test_what_a_stream_never_took_is_dropped(parquet, out):
    def prepare_stream(inputs):
        yield from itertools.islice(inputs, 3)

    result = dataprep.convert(parquet({"id": range(8)}), out, hook=prepare_stream)
    assert (result.records, result.converted, result.dropped) == (3, 3, 5)


@pytest.mark.parametrize("bad", [[0], [13, 14, 57], [104], [9, 10, 100]])
def test_a_late_failure_of_a_stream_is_narrowed_to_its_inputs(parquet, out, hook_file, bad):
    table, options = parquet({"id": range(105)}), {"hook_params": {"bad": bad}}
    with pytest.raises(DataprepError, match=r"(?s)after it took .*row \d+.*a bad pack"):
        dataprep.convert(table, out, hook=hook_file(PACK), **options)
    result = dataprep.convert(table, out, hook=hook_file(PACK), on_error="skip", **options)
    good = [i for i in range(105) if i not in bad]
    assert [e["ids"] for e in examples_of(out)] == [
        good[i : i + 10] for i in range(0, len(good), 10)
    ]
    assert sorted(rejected_names(out)) == sorted(f"in.parquet row {i}" for i in bad)
    assert (result.converted, result.rejected, result.dropped) == (len(good), len(bad), 0)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("raise OSError('no model')\n    yield", "before it took any input"),
        ("return {'a': 1}", "returned a dict. It must yield"),
        ("if len(list(inputs)) > 1: raise ValueError\n    yield {}", "No input fails by itself"),
        ("list(inputs)\n    raise ValueError('always')\n    yield", "always"),
    ],
)
def test_a_failure_that_is_no_inputs_stops_a_skipping_job(parquet, out, hook_file, body, message):
    hook = hook_file(f"def prepare_stream(inputs):\n    {body}")
    with pytest.raises(DataprepError, match=message):
        dataprep.convert(parquet({"id": range(6)}), out, hook=hook, on_error="skip")


def test_a_stream_gets_each_input_as_prepare_data_would(tmp_path, out):
    tar = write_tar(tmp_path / "in.tar", [("a/1.x", b"p"), ("a/1.y", b"q"), ("b/2.x", b"r")])

    def prepare_stream(inputs):
        for one in inputs:
            if isinstance(one, tuple):
                yield {"seen": [one[0].read(), one[1].encode()]}
            else:
                yield {"seen": sorted(decode_record(one) if isinstance(one, bytes) else one)}

    def seen(source, name, **options):
        dataprep.convert(source, tmp_path / name, hook=prepare_stream, **options)
        return [b" ".join(example["seen"]) for example in examples_of(tmp_path / name)]

    assert seen(tar, "files") == [b"p a/1.x", b"q a/1.y", b"r b/2.x"]
    assert seen(tar, "samples", group_by_key=True) == [b"__key__ x y", b"__key__ x"]
    assert seen(tmp_path / "files", "records") == [b"seen"] * 3


def test_a_stream_may_yield_tables_among_its_records(parquet, out):
    def prepare_stream(inputs):
        yield {"id": -1}
        yield pd.DataFrame(list(inputs))
        yield None
        yield {"id": -2}

    dataprep.convert(parquet({"id": range(3)}), out, hook=prepare_stream)
    assert examples_of(out) == [{"id": [i]} for i in (-1, 0, 1, 2, -2)]


@pytest.mark.parametrize("of_dataset", [False, True])
def test_a_pack_never_mixes_two_splits(parquet, tmp_path, hook_file, of_dataset):
    source = parquet({"id": range(90), "side": ["train", "train", "val"] * 30})
    pack = PACK
    if of_dataset:
        source = dataprep.convert(source, tmp_path / "rows").output
        pack = "    from readers.examples import decode_record\n" + PACK.replace(
            'row["id"]', 'decode_record(row)["id"][0]'
        )
    dataprep.convert(source, tmp_path / "by", hook=hook_file(pack), split_by="side")
    assert packed_ids(tmp_path / "by", "val") == list(range(2, 90, 3))
    assert packed_ids(tmp_path / "by", "train") == [i for i in range(90) if i % 3 < 2]
    shares = {"split": "train=0.7,val=0.3", "split_key": "id"}
    dataprep.convert(source, tmp_path / "plain", **shares)
    dataprep.convert(source, tmp_path / "packs", hook=hook_file(pack), **shares)
    for split in ("train", "val"):
        expected = [example["id"][0] for example in examples_of(tmp_path / "plain", split)]
        assert packed_ids(tmp_path / "packs", split) == expected


@pytest.mark.slow
def test_a_stream_gives_the_same_bytes_on_any_workers_and_survives_a_crash(
    parquet, tmp_path, hook_file
):
    table = parquet({"id": range(1500)})
    hook = hook_file(PACK.replace('raise ValueError("a bad pack")', "os._exit(3)"))
    for workers in (1, 3):
        commands.succeed(
            *("convert", table, tmp_path / f"on{workers}", "--workers", workers, "--hook", hook),
            *("--hook-params", "size=7"),
        )
    assert records_of(tmp_path / "on1") == records_of(tmp_path / "on3")
    assert tree(tmp_path / "on1" / "data") == tree(tmp_path / "on3" / "data")
    assert packed_ids(tmp_path / "on1") == list(range(1500))
    options = {"hook_params": "size=2;bad=[4]", "on_error": "skip", "workers": 1, "limit": 8}
    dataprep.convert(table, tmp_path / "crash", hook=hook, **options)
    assert rejected_names(tmp_path / "crash") == ["in.parquet row 4"]
    assert packed_ids(tmp_path / "crash") == [0, 1, 2, 3, 5, 6, 7]


def test_a_batch_of_files_may_give_arrays_and_keeps_the_class_names(tar, files, out):
    def prepare_batch(batch):
        assert batch.schema.names == ["data", "filename", "label"]
        sizes = np.array([len(data) for data in batch["data"].to_pylist()], np.float32)
        return {
            "embedding": sizes[:, None, None] * np.ones((2, 3), np.float32),
            "label": batch["label"],
            "batch": [len(batch)] * len(batch),
        }

    dataprep.convert(tar, out, hook=prepare_batch, batch_size=50)
    assert examples_of(out) == [
        {
            "embedding": [len(data)] * 6,
            "embedding#shape": [2, 3],
            "label": [int(name[4])],
            "batch": [50 if i < 100 else 20],
        }
        for i, (name, data) in enumerate(files)
    ]
    assert open_reader(out).metadata.schema["embedding"] == Feature(
        "float", "float", (2, 3), shaped=True
    )
    assert manifest_of(out)["class_names"] == ["0", "1", "2", "3"]


def test_a_batch_may_give_a_list_of_arrays_that_differ_in_shape(tar, files, out):
    def prepare_batch(batch):
        sizes = map(len, batch["data"].to_pylist())
        return {"boxes": [np.ones((n % 3, 4), np.int16) for n in sizes], "label": batch["label"]}

    dataprep.convert(tar, out, hook=prepare_batch)
    assert [e["boxes"] for e in examples_of(out)] == [[1] * 4 * (len(d) % 3) for _, d in files]
    assert open_reader(out).metadata.schema["boxes"] == Feature(
        "int64", "int16", (None, 4), shaped=True
    )
    assert manifest_of(out)["class_names"] == ["0", "1", "2", "3"]


def test_only_the_bad_files_of_a_batch_are_rejected(tar, files, out):
    bad = [files[5][0], files[77][0]]

    def prepare_batch(batch):
        assert not set(bad) & set(batch["filename"].to_pylist())
        return batch.select(["filename"])

    dataprep.convert(tar, out, hook=prepare_batch, on_error="skip")
    assert [entry["name"] for entry in open_reader(out).rejected()] == bad
    assert examples_of(out) == [{"filename": [n.encode()]} for n, _ in files if n not in bad]


def test_batch_size_holds_across_a_tables_row_groups(parquet, out):
    def prepare_batch(batch):
        return {"size": [len(batch)], "first": batch["id"][:1]}

    dataprep.convert(
        parquet({"id": range(1000)}, row_group_size=70), out, hook=prepare_batch, batch_size=300
    )
    assert [(*e["first"], *e["size"]) for e in examples_of(out)] == [
        (0, 300), (300, 300), (600, 300), (900, 100),
    ]  # fmt: skip


@pytest.mark.parametrize("form", ["prepare_data", "prepare_batch", "prepare_stream"])
def test_a_long_table_with_a_hook_has_tasks_for_many_workers(parquet, out, hook_file, form):
    table = parquet({"id": np.arange(20_000)})
    hook = hook_file(f"def {form}(given): return given")
    steps = []
    dataprep.convert(table, out, hook=hook, progress=steps.append)
    assert sum(step.stage == "Converting" for step in steps) >= 16
    dataprep.convert(table, plain := out.with_name("plain"))
    assert tree(out / "data") == tree(plain / "data")


def test_a_hooked_reader_serves_the_hooks_records_and_leaves_nothing(parquet, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    table = parquet({"id": range(4)})
    with hooked_reader(table, lambda row: {"twice": 2 * row["id"]}, scratch=scratch) as reader:
        assert [decode_record(r) for r in read_all(reader)] == [
            {"twice": [2 * i]} for i in range(4)
        ]
    with pytest.raises(DataprepError), hooked_reader(table, lambda row: 1 / 0, scratch=scratch):
        pass
    assert not list(scratch.iterdir())


def test_a_file_with_no_fitting_function_is_explained(tar, out, hook_file):
    with pytest.raises(DataprepError, match=r"has no hook for files. Define prepare_data"):
        dataprep.convert(tar, out, hook=hook_file("def prepare(x): pass"))
    with pytest.raises(DataprepError, match=r"must give a RecordBatch"):
        dataprep.convert(tar, out, hook=hook_file("def prepare_batch(b): return 3"), overwrite=True)
