import json
import os
import random
import shutil
import signal
import subprocess
import sys

import pytest

import dataprep
from readers import DataprepError, open_reader
from tests import commands
from tests.archives import sorted_files, write_tar
from tests.faults import run_faults, start, wait_for
from tests.stored import read_all, records_of, tree

LOGGING_HOOK = """
    def prepare_data(file, name):
        with open(f"{HERE}/calls", "a") as calls:
            print(name, file=calls)
        while "0-100." in name and flag("hold"):
            open(f"{HERE}/held", "w").close()
            time.sleep(0.02)
        if "0-100." in name and flag("fail"):
            raise OSError(28, "No space left on device")
        return file.read()
"""


def test_rejected_inputs_are_listed_and_the_summary_balances(tmp_path, out, hook_file):
    hook = hook_file("""
        import ctypes

        def prepare_data(file, name):
            if "drop" not in name:
                yield name.encode()
            if "bad" in name:
                raise ValueError("not an image")
            if "crash" in name:
                ctypes.string_at(0)
    """)
    names = ["a", "bad\n1", "drop", "._b", "crash", "c", "bad2"]
    tar = write_tar(tmp_path / "in.tar", [(name, b"") for name in names])
    with pytest.raises(DataprepError, match="More than 2 inputs were rejected"):
        dataprep.convert(tar, out, hook=hook, on_error="skip", max_errors=2)
    result = dataprep.convert(tar, out, hook=hook, on_error="skip", max_errors=3)
    assert records_of(out) == [b"a", b"c"]
    assert (result.inputs, result.converted, result.dropped, result.rejected, result.skipped) == (
        7,
        2,
        1,
        3,
        1,
    )
    rejected = [json.loads(line) for line in (out / "rejected.jsonl").read_text().splitlines()]
    assert [entry["name"] for entry in rejected] == ["bad\n1", "crash", "bad2"]
    assert "not an image" in rejected[0]["error"] and "SIGSEGV" in rejected[1]["error"]
    assert 'File "hook.py", line' in rejected[0]["error"]

    more = write_tar(tmp_path / "more.tar", [("bad3", b""), ("d", b"")])
    dataprep.convert(more, out, hook=hook, on_error="skip", append=True)
    assert [entry["name"] for entry in open_reader(out).rejected()][2:] == ["bad2", "bad3"]
    crashing = write_tar(tmp_path / "crash.tar", [("e", b""), ("crash", b"")])
    with pytest.raises(DataprepError, match=r"crashed its process on crash.*SIGSEGV"):
        dataprep.convert(crashing, out, hook=hook, overwrite=True)
    assert records_of(out) == [b"a", b"c", b"d"]


def test_a_file_that_is_gone_is_rejected_and_an_archive_that_is_gone_is_not(tmp_path, out, tar):
    folder = tmp_path / "files"
    folder.mkdir()
    for name in "abc":
        (folder / name).write_text(name)

    def removing(path):
        def hook(file, name):
            path.unlink(missing_ok=True)
            return file.read()

        return {"hook": hook, "on_error": "skip", "workers": 1}

    assert dataprep.convert(folder, out, **removing(folder / "b")).rejected == 1
    assert records_of(out) == [b"a", b"c"]
    with pytest.raises(FileNotFoundError, match=r"in\.tar"):
        dataprep.convert(tar, out, overwrite=True, **removing(tar))
    assert records_of(out) == [b"a", b"c"]


def test_a_worker_that_dies_once_costs_nothing_even_if_its_child_lives(tar, out, files, hook_file):
    hook = hook_file("""
        def prepare_data(file, name):
            if "0-50." in name and not flag("died"):
                open(f"{HERE}/died", "w").close()
                if os.fork() == 0:
                    for _ in range(6000):
                        time.sleep(0.05 * (not flag("out/manifest.json")))
                    os._exit(0)
                os.kill(os.getpid(), 9)
            return file.read()
    """)
    assert dataprep.convert(tar, out, hook=hook, on_error="skip").rejected == 0
    assert records_of(out) == [data for _, data in files]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_resuming_redoes_only_unfinished_tasks(tmp_path, tar, out, files, hook_file, how):
    arguments = ["convert", tar, out, "--hook", hook_file(LOGGING_HOOK)]
    (tmp_path / "hold").touch()
    with start(*arguments, "--workers", 1) as job:
        wait_for((tmp_path / "held").exists)
        assert "Another job is writing" in commands.fail(*arguments, "--overwrite")
        job.send_signal(how)
        assert job.wait(60) == (130 if how == signal.SIGINT else -9)
    assert "unfinished conversion" in commands.fail("inspect", out)
    (tmp_path / "hold").unlink()
    (tmp_path / "calls").unlink()
    damaged = min((out / "_staging").glob("*/task-000000*.0"))
    damaged.write_bytes(bytes(damaged.stat().st_size))
    result = commands.succeed(*arguments, "--workers", 3)
    redone = set((tmp_path / "calls").read_text().split())
    assert {name for name, _ in files[:2] + files[100:]} <= redone
    assert len(redone) == 120 - result["resumed"] < 35
    assert records_of(out) == [data for _, data in files]
    assert sorted(os.listdir(out)) == ["_ledger", "data", "index", "manifest.json"]


def test_what_changed_is_named_and_never_mixed(tmp_path, tar, out, hook_file):
    hook = hook_file("import sibling\n" + LOGGING_HOOK.replace("\n    ", "\n"))
    sibling = hook_file("", "sibling.py")
    (tmp_path / "fail").touch()
    with pytest.raises(DataprepError, match="No space left"):
        dataprep.convert(tar, out, hook=hook, on_error="skip")
    (tmp_path / "fail").unlink()
    with pytest.raises(DataprepError, match="option records_per_file changed from None to 9"):
        dataprep.convert(tar, out, hook=hook, records_per_file=9)
    sibling.write_text("SCALE = 2")
    others = sorted_files(120, seed=1)
    write_tar(tar, others)
    with pytest.raises(DataprepError, match="the inputs changed; the hook changed"):
        dataprep.convert(tar, out, hook=hook)
    assert dataprep.convert(tar, out, hook=hook, overwrite=True).resumed == 0
    assert records_of(out) == [data for _, data in others]


def test_a_disk_that_takes_no_more(tmp_path, out):
    import resource

    files = [
        (f"{i}.png", random.Random(i).randbytes(20_000 if i == 90 else 50)) for i in range(100)
    ]
    arguments = ["convert", write_tar(tmp_path / "in.tar", files), out, "--workers", 1]

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    message = commands.fail(*arguments, preexec_fn=limit)
    assert "File too large" in message and "the same command resumes" in message
    assert commands.succeed(*arguments)["resumed"] > 80
    commands.succeed(*arguments[:2], tmp_path / "undisturbed")
    assert tree(out) == tree(tmp_path / "undisturbed")


DIE_AT_STEP = """
import os, sys
import dataprep

steps = int(sys.argv[1])

def count(event, arguments):
    global steps
    if event in ("os.link", "os.remove", "os.rename", "os.rmdir") and committing:
        if (steps := steps - 1) < 0:
            os._exit(9)

committing = []
sys.addaudithook(count)
dataprep.convert(
    sys.argv[2], sys.argv[3], records_per_file=2, workers=1, sync=False,
    progress=lambda progress: progress.stage == "Committing" and committing.append(1),
    **dict.fromkeys(sys.argv[4:], True),
)
"""


@pytest.mark.parametrize("modes", [(), ("overwrite",), ("append",), ("overwrite", "flat")], ids=str)
def test_a_kill_at_every_step_of_the_commit(tmp_path, modes):
    old = write_tar(tmp_path / "old.tar", sorted_files(5, classes=1, seed=1))
    new = write_tar(tmp_path / "new.tar", sorted_files(3, classes=1, seed=2))
    options = {"records_per_file": 2, "workers": 1, "sync": False, "flat": "flat" in modes}
    before = tmp_path / "before"
    before.mkdir()
    if modes:
        dataprep.convert(old, before, **options)
    options |= dict.fromkeys(modes, True)
    expected = shutil.copytree(before, tmp_path / "expected")
    dataprep.convert(new, expected, **options)
    whole = [read_all(open_reader(folder)) for folder in ([before] * bool(modes) + [expected])]
    as_update = {} if {"flat", "append"} & {*modes} else {"overwrite": False, "update": True}
    for step in range(100):
        out = shutil.copytree(before, tmp_path / str(step))
        command = [sys.executable, "-c", DIE_AT_STEP, str(step), new, out, *modes]
        if subprocess.run(command, timeout=60).returncode == 0:
            break
        try:
            assert read_all(open_reader(out)) in whole
        except DataprepError as error:
            assert "unfinished" in str(error) and modes in ((), ("overwrite", "flat"))
        # Killed as it gave up its lock, an overwrite is over, and another would be version 3.
        is_over = not list(out.glob("_staging/*.json"))
        dataprep.convert(new, out, **options | (as_update if is_over else {}))
        assert tree(out) == tree(expected)
    assert 10 < step < 99


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "store", "kills"),
    [
        ("local", "disk", 6),
        pytest.param("local", "s3", 3, marks=pytest.mark.system),
        pytest.param("spark", "disk", 1, marks=pytest.mark.system),
    ],
)
def test_random_kills_leave_the_same_bytes(tmp_path, engine, store, kills, request):
    bucket = request.getfixturevalue("s3") if store == "s3" else None
    assert run_faults(tmp_path, engine, bucket, kills, seed=0) == kills
