"""What people do between a job and its rerun must never mix, repeat or destroy records."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dataprep
from readers import DataprepError, open_reader
from tests import commands
from tests.stored import examples_of, manifest_of, read_all, tree

FIXTURES = Path(__file__).parents[3] / "fixtures"
PETS = {f"{kind}/{n}.jpg": f"{kind}{n}" for kind in ("cat", "dog") for n in range(20)}
LABELLING = """
    {}
    def prepare_data(file, name):
        return {{"pair": f"{{name[:3]}} {{LABELS[name[:3]]}}"}}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("import json; LABELS = json.load(open(HERE + '/lab' + 'els'))", "file .*labels"),
        ("from my_labels import LABELS", "module my_labels"),
        ("import json; LABELS = json.loads(os.environ['LABELS'])", "variable LABELS"),
    ],
    ids=["file", "module", "variable"],
)
def test_what_the_hook_used_is_part_of_the_job(
    tmp_path, out, folder, hook_file, values, monkeypatch, line, named
):
    def set_labels(text):
        folder({"labels": text, "lib/my_labels.py": f"LABELS = {text}"}, "")
        monkeypatch.setenv("LABELS", text)

    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "lib"))
    monkeypatch.syspath_prepend(tmp_path / "lib")
    job = {"hook": hook_file(LABELLING.format(line)), "workers": 1}
    set_labels('{"cat": 0}')
    with pytest.raises(DataprepError, match="KeyError"):
        dataprep.convert(source := folder(PETS), out, **job)
    set_labels('{"dog": 0, "cat": 1, "secret-value": 2}')
    with pytest.raises(DataprepError, match=f"{named}, which the hook uses, changed"):
        dataprep.convert(source, out, **job)
    assert dataprep.convert(source, out, overwrite=True, **job).resumed == 0
    assert values("pair") == ["cat 1"] * 20 + ["dog 0"] * 20
    assert b"secret-value" not in b"".join(tree(out).values())


def test_a_file_that_moved_to_another_class_is_noticed(out, folder, values):
    source = folder(PETS | {"dog/99.jpg": ""})

    def hook(file, name):
        return {"name": name, "first": file.read()[0]}

    with pytest.raises(DataprepError, match="IndexError"):
        dataprep.convert(source, out, hook=hook)
    (source / "dog/99.jpg").unlink()
    (source / "cat/19.jpg").rename(source / "dog/99.jpg")
    dataprep.convert(source, out, hook=hook, overwrite=True)
    assert values("name") == sorted({*PETS, "dog/99.jpg"} - {"cat/19.jpg"})


@pytest.mark.slow
def test_a_function_that_holds_a_set_is_the_same_hook_in_every_process(tmp_path, folder, values):
    script = (
        "import dataprep\n"
        "def keep(file, name):\n"
        "    return {'name': name} if name[-3:] in {'jpg', 'png', 'gif', 'bmp'} else None\n"
        "print(dataprep.convert('src', 'out', hook=keep, update=True, workers=1).action)"
    )
    folder(PETS)
    actions = [
        subprocess.check_output(
            [sys.executable, "-c", script],
            cwd=tmp_path,
            env=os.environ | {"PYTHONHASHSEED": seed},
            timeout=60,
        )
        for seed in "12"
    ]
    assert (actions, values("name")) == ([b"create\n", b"nothing\n"], sorted(PETS))


def test_no_file_changes_side_when_a_folder_is_added(tmp_path, folder, values):
    folder({f"mon/cat/{n}.jpg": f"m{n}" for n in range(60)}, "days")
    dataprep.convert(f"{tmp_path}/days/*", tmp_path / "one", split="train=0.7,val=0.3")
    folder({"tue/cat/new.jpg": "t"}, "days")
    dataprep.convert(f"{tmp_path}/days/*", tmp_path / "two", split="train=0.7,val=0.3")
    val = values("data", tmp_path / "one", "val")
    assert val and [v for v in values("data", tmp_path / "two", "val") if v != "t"] == val
    dataprep.convert(tmp_path / "one", tmp_path / "resharded", format="tfrecord")
    assert values("data", tmp_path / "resharded", "val") == val
    assert len(read_all(open_reader(tmp_path / "resharded", split="val"))) == len(val)


@pytest.mark.parametrize(
    "other",
    [{"split": "train=0.5,val=0.5"}, {"split_key": "x"}, {"split": None, "split_key": None}],
)
def test_an_append_keeps_to_the_split_rule(out, folder, other):
    tables = folder({"a.csv": "user,x\n1,1\n", "b.csv": "user,x\n1,2\n"})
    rule = {"split": "train=0.8,val=0.2", "split_key": "user"}
    dataprep.convert(tables / "a.csv", out, **rule)
    before = tree(out)
    with pytest.raises(DataprepError, match="Give the same"):
        dataprep.convert(tables / "b.csv", out, append=True, **rule | other)
    assert tree(out) == before


def test_an_empty_side_gets_a_warning(out, folder, caplog):
    dataprep.convert(folder({"1.png": ""}), out, split="train=0.5,val=0.5")
    assert caplog.text.count("has no records") == 1


def test_a_users_own_staging_folder_stays(out, folder, tar):
    folder({"_staging/notes.txt": "precious"}, "out")
    with pytest.raises(DataprepError, match=r"notes\.txt is not dataprep's"):
        dataprep.convert(tar, out, overwrite=True)
    assert tree(out) == {"_staging/notes.txt": b"precious"}


@pytest.mark.parametrize("inside", ["src/out", "link/out"])
@pytest.mark.parametrize("files", [PETS, {"a.jsonl": '{"id": 1}\n'}], ids=["files", "table"])
def test_an_output_inside_the_source_is_refused(tmp_path, folder, inside, files):
    (tmp_path / "link").symlink_to(source := folder(files))
    with pytest.raises(DataprepError, match="would be read back in"):
        dataprep.convert(source, tmp_path / inside)
    assert sorted(tree(source)) == sorted(files)


def test_one_tar_under_two_names_is_refused(tmp_path, tar, out):
    (tmp_path / "latest.tar").symlink_to(tar)
    with pytest.raises(DataprepError, match="are the same, through a link"):
        dataprep.convert(f"{tmp_path}/*.tar", out)


@pytest.mark.parametrize("mode", ["overwrite", "update"])
def test_a_forgotten_return_leaves_the_dataset_alone(tar, out, mode):
    dataprep.convert(tar, out)
    before = tree(out)
    with pytest.raises(DataprepError, match="does it return one"):
        dataprep.convert(tar, out, hook=lambda file, name: None, **{mode: True})
    assert tree(out) == before


def test_an_append_cannot_change_how_old_records_read_back(out, folder):
    def image(side, dtype):
        return lambda file, name: {"image": np.ones((side, side), dtype)}

    dataprep.convert(folder({"1": ""}, "a"), out, hook=image(2, "uint8"))
    with pytest.raises(DataprepError, match=r"'image' is .* here and uint8\[2, 2\] there"):
        dataprep.convert(folder({"2": ""}, "b"), out, hook=image(2, "int32"), append=True)


@pytest.mark.slow
def test_a_killed_rewrite_in_place_applies_its_hook_once(tmp_path, out, folder, hook_file, values):
    dataprep.convert(folder({"a.csv": "x\n1\n2\n3\n"}), out)
    hook = hook_file("def prepare_batch(b): return {'x': b['x'].to_numpy() * 10}")
    script = (
        "import os, sys, dataprep\n"
        "from dataprep.conversion.publishing import commit\n"
        "clear = commit.clear_staging\n"
        "commit.clear_staging = lambda out: os._exit(9) if commit.is_pending(out) else clear(out)\n"
        "dataprep.convert(sys.argv[1], sys.argv[1], hook=sys.argv[2], overwrite=True)"
    )
    assert subprocess.run([sys.executable, "-c", script, out, hook], timeout=60).returncode == 9
    dataprep.convert(out, out, hook=hook, overwrite=True)
    assert values("x") == [10, 20, 30]


@pytest.mark.slow
def test_rejections_from_an_outage_are_tried_again(tmp_path, out, folder, hook_file, values):
    hook = hook_file("""
        def prepare_data(file, name):
            if flag("outage"):
                raise ConnectionError
            return {"name": name}
    """)
    job = {"hook": hook, "workers": 1, "on_error": "skip", "max_errors": 5}
    (tmp_path / "outage").touch()
    with pytest.raises(DataprepError, match="More than 5"):
        dataprep.convert(source := folder(PETS), out, **job)
    (tmp_path / "outage").unlink()
    assert dataprep.convert(source, out, **job).rejected == 0
    assert values("name") == sorted(PETS)


@pytest.mark.parametrize("name", ["recordio", "tfrecord-gzip"])
def test_a_dataset_of_the_first_release_takes_appends_and_updates(tmp_path, out, name, caplog):
    shutil.copytree(FIXTURES / "dataset-v1" / name, out)
    old, splits = read_all(open_reader(out)), manifest_of(out)["splits"]
    more = tmp_path / "more"
    dataprep.convert(out, more, limit=1)
    for _ in range(2):
        dataprep.convert(more, out, append=True)
    assert sorted(read_all(open_reader(out))) == sorted([*old, old[0]])
    assert dataprep.verify(out).ok and manifest_of(out)["splits"] == splits
    assert manifest_of(out)["version"] == 3
    result = dataprep.convert(more, out, update=True, allow_shrink=True)
    assert "kept no ledger" in result.reasons[0]
    assert len(examples_of(out)) == 1


def test_failures_have_a_kind_for_schedulers(tar, out):
    def kind(*arguments):
        done = commands.run("convert", *arguments, "--json")
        assert done.returncode
        return json.loads(done.stdout)["kind"]

    dataprep.convert(tar, out)
    assert kind(tar, out) == "exists"
    assert kind(tar, out, "--no-such-flag") == kind(tar, out, "--workers", 0) == "usage"
