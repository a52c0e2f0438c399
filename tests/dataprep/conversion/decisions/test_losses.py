"""An update refuses a source that is unwell, and changes nothing."""

import os
import shutil

import fsspec
import pytest

import dataprep
from readers import DataprepError
from tests.archives import write_tar
from tests.stored import records_of, tree


@pytest.fixture
def update(out):
    return lambda source, **options: dataprep.convert(source, out, update=True, **options)


@pytest.fixture
def refusal(out, update):
    """Return the kind of the error that an update must raise."""

    def run(source, match=None, **options):
        before = tree(out)
        with pytest.raises(DataprepError, match=match) as caught:
            update(source, **options)
        assert tree(out) == before
        return caught.value.kind

    return run


def numbered(prefix, count):
    return {f"{prefix}/{number}.jpg": f"{prefix} {number}" for number in range(count)}


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"dedup": "data"}])
def test_an_unmounted_disk_is_not_taken_for_deleted_files(out, folder, update, refusal, options):
    sources = [folder(numbered("cat", 4), "nfs"), folder(numbered("dog", 1), "ssd")]
    update(sources, **options)
    shutil.rmtree(sources[0] / "cat")
    assert refusal(sources, **options) in ("source_shrinking", "source_missing")
    (sources[0] / "NOT_MOUNTED").touch()
    assert refusal(sources, "from 5 records to 2", **options) == "source_shrinking"
    update(sources, allow_shrink=True, **options)
    assert len(records_of(out)) == 2


def test_half_is_the_limit(tmp_path, out, update, refusal):
    (tmp_path / "mnt").mkdir()
    tars = [write_tar(tmp_path / f"mnt/{n}.tar", [(f"x/{n}.jpg", b"%d" % n)]) for n in range(6)]
    update(pattern := f"{tmp_path}/mnt/*.tar")
    for tar in tars[:2]:
        tar.unlink()
    assert update(pattern).removed == 2
    for tar in tars[2:4]:
        tar.unlink()
    assert refusal(pattern) == refusal(pattern, dry_run=True) == "source_shrinking"
    assert refusal(pattern, hook=lambda file, name: {"name": name}) == "source_shrinking"
    shutil.rmtree(tmp_path / "mnt")
    assert refusal(pattern) == refusal(tmp_path / "mnt") == "source_missing"


def test_inputs_that_give_no_record_hide_no_loss(folder, update, refusal):
    def hook(file, name):
        return {"name": name} if name.startswith("cat") else None

    update(source := folder(numbered("cat", 2) | numbered("notes", 9)), hook=hook)
    shutil.rmtree(source / "cat")
    assert refusal(source, "from 2 records to 0", hook=hook) == "source_shrinking"


def test_a_rolling_window_and_a_stricter_hook_are_no_loss(out, folder, update):
    update(source := folder(numbered("mon", 4)))
    shutil.rmtree(source / "mon")
    assert update(folder(numbered("tue", 4))).removed == 4
    (source / "tue/3.jpg").unlink()
    update(source, hook=lambda file, name: {"name": name} if "0" in name else None)
    assert len(records_of(out)) == 1


@pytest.mark.parametrize("named", [["t"], ["t/*/*.parquet"], ["t/ds=1", "t/ds=2", "t/ds=3"]])
def test_a_partition_that_spark_is_writing(tmp_path, parquet, update, refusal, named):
    files = [parquet({"id": [day]}, f"t/ds={day}/part-0.parquet") for day in (1, 2, 3)]
    update(source := [f"{tmp_path}/{name}" for name in named])
    files[2].unlink()
    (tmp_path / "t/ds=3/_temporary/0").mkdir(parents=True)
    assert refusal(source, "ds=3/_temporary") == "source_unfinished"


@pytest.mark.parametrize("pattern", ["", "/*/*.csv"])
def test_a_writer_is_seen_on_a_store(tmp_path, update, refusal, pattern):
    store, table = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    store.pipe({f"{table}/ds={day}/part-0.csv": b"id\n1\n" for day in (1, 2, 3)})
    update(table + pattern)
    store.mv(f"{table}/ds=3/part-0.csv", f"{table}/ds=3/_temporary/0/part-0.csv")
    assert refusal(table + pattern, "ds=3/_temporary") == "source_unfinished"


def test_an_empty_table_file(folder, update, refusal, values):
    update(source := folder({"a.csv": "id\n1\n2\n", "b.csv": "id\n3\n"}))
    assert refusal(folder({"b.csv": ""}), r"b\.csv is empty") == "source_unfinished"
    assert refusal(folder({"a.csv": ""}), r"a\.csv is empty") == "source_unfinished"
    folder({"a.csv": "id\n1\n2\n", "_SUCCESS": ""})  # Spark writes empty files for empty tasks.
    update(source)
    assert values("id") == [1, 2]


def test_a_tar_whose_copy_was_given_its_size_first(tmp_path, update, refusal):
    tar = write_tar(tmp_path / "a.tar", [(f"x/{n}.jpg", b"x" * 6000) for n in range(20)])
    update(tar)
    size = tar.stat().st_size
    os.truncate(tar, 103_000)
    os.truncate(tar, size)
    assert refusal(tar, "long run of zeros") == "source_unfinished"


@pytest.mark.parametrize("mark", [".part", ".crdownload", ".tmp", "._COPYING_", ".aria2"])
@pytest.mark.parametrize("name", ["a.tar", "a.csv", "cat/a.jpg"])
def test_a_partial_copy_is_never_converted(tmp_path, folder, update, refusal, name, mark):
    source = folder({name: "id\n1\n", f".hidden{mark}": "x"})
    if name == "a.tar":
        write_tar(source / name, [("cat/a.jpg", b"x")])
    update(source)
    shutil.copy(source / name, source / f"{name}{mark}")
    assert refusal(source, "downloaded or copied") == "source_unfinished"
    for named in (source, source / f"{name}{'' if mark == '.aria2' else '*'}"):
        with pytest.raises(DataprepError, match="downloaded or copied"):
            dataprep.convert(named, tmp_path / "first")


def test_a_partial_copy_that_members_leaves_out_is_no_matter(folder, update):
    source = folder({"cat/a.jpg": "x", "cat/a.part": "x"})
    assert update(source, reader_options={"members": "*.jpg"}).records == 1


@pytest.mark.parametrize("kind", ["tar", "gztar", "zip"])
@pytest.mark.parametrize("count", [1, 2])
def test_an_archive_that_is_half_copied(tmp_path, folder, update, refusal, kind, count):
    files = folder({f"x/{n}.jpg": os.urandom(3000).hex() for n in range(20)})
    paths = [shutil.make_archive(tmp_path / f"all/{n}", kind, files) for n in range(count)]
    update(paths)
    os.truncate(paths[-1], os.path.getsize(paths[-1]) // 2)
    assert refusal(paths, "is cut") == "source_unfinished"


def _call_service(down, name):
    if os.path.exists(down) and name.startswith("1"):
        raise ConnectionError("down")


def prepare_batch(batch, down):
    for name in batch["filename"].to_pylist():
        _call_service(down, name)
    return batch


@pytest.mark.parametrize(
    ("files", "more", "job"),
    [
        (
            {"1": "a", "2": "b"},
            {"3": "c"},
            {"hook": lambda f, n, down: _call_service(down, n) or {"d": f.read()}, "dedup": "d"},
        ),
        ({"1": "a", "2": "b"}, {"3": "c"}, {"hook": prepare_batch}),
        (
            {"a.csv": "id\n2\n1\n"},
            {"b.csv": "id\n3\n"},
            {"hook": lambda r, down: _call_service(down, str(r["id"])) or r, "shuffle": True},
        ),
    ],
    ids=["dedup", "batch", "rows"],
)
def test_an_outage_rejects_nothing_that_converted_before(
    tmp_path, out, folder, update, refusal, files, more, job
):
    job |= {"on_error": "skip", "hook_params": {"down": f"{tmp_path}/down"}}
    update(folder(files), **job)
    (tmp_path / "down").touch()
    assert refusal(folder(more), "1 input that converted before failed now", **job) == "refused"
    (tmp_path / "down").unlink()
    update(folder({}), **job)
    assert len(records_of(out)) == 3


@pytest.mark.parametrize("job", [{}, {"shuffle": True}])
def test_a_bad_input_is_skipped_and_adds_no_version_later(out, folder, update, job):
    job |= {"on_error": "skip", "hook": lambda file, name: {"n": int(file.read())}}
    update(folder({"a": "1", "b": "2", "c": "3"}), **job)
    assert update(folder({"b": "bad", "d": "bad"}), **job).rejected == 2
    before, again = tree(out), update(folder({}), **job)
    assert (again.action, again.rejected, tree(out)) == ("nothing", 2, before)


def test_an_update_gives_no_number_another_class(folder, update, refusal):
    update(source := folder({"cat/1": "c", "dog/1": "d"}))
    assert refusal(source, "Class 0 is 'cat'", classes="dog,cat") == "refused"
