import base64
import contextlib
import json
import os
import pty
import subprocess
import sys

import pytest

from readers import recordio
from tests import commands
from tests.archives import write_tar

HOSTILE = "cat/\x1b[2J[bold]\u202ename"


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    tar = write_tar(folder / "in.tar", [(HOSTILE, b"\xff\x00"), ("dog/b", b"text"), ("._c", b"")])
    done = commands.run("convert", tar, folder / "out", "--format", "TFRecord")
    assert "3 inputs = 2 converted + 0 dropped by the hook + 0 rejected + 1 skipped" in done.stdout
    assert "skipped: 1 dot files" in done.stdout
    assert "Converting: " in done.stderr and "\x1b" not in done.stderr
    return folder / "out"


def test_inspect_and_verify(dataset):
    facts = commands.succeed("inspect", dataset)
    assert (facts["records"], facts["format"], facts["class_names"]) == (
        2,
        "tfrecord",
        ["cat", "dog"],
    )
    assert "  label     int64\n" in commands.run("inspect", dataset).stdout
    assert commands.succeed("inspect", dataset.parent / "in.tar")["skipped"] == {"dot files": 1}
    assert commands.succeed("verify", dataset) == {
        "records": 2,
        "shards": 1,
        "problems": {},
        "ok": True,
    }


def test_verify_fails_on_damage(tmp_path):
    with recordio.Writer(tmp_path / "a") as writer:
        writer.write(b"record")
    (tmp_path / "b").write_bytes((tmp_path / "a").read_bytes()[:-1])
    assert f"{tmp_path / 'b'}: at offset 0" in commands.fail("verify", tmp_path)


def test_head_keeps_names_as_text(dataset):
    text = commands.run("head", dataset).stdout
    assert r"\u001b[2J[bold]\u202ename" in text and "\x1b" not in text
    assert commands.succeed("head", dataset, "-n", 1)["records"] == [
        {
            "data": [{"base64": base64.b64encode(b"\xff\x00").decode()}],
            "filename": [HOSTILE],
            "label": [0],
        }
    ]


@pytest.mark.slow
def test_head_shows_sequence_examples_and_other_bytes(tmp_path):
    import tensorflow as tf

    sequence = tf.train.SequenceExample()
    sequence.context.feature["id"].int64_list.value.append(7)
    for step in (1.5, 2.5):
        sequence.feature_lists.feature_list["x"].feature.add().float_list.value.append(step)
    with recordio.Writer(tmp_path / "x") as writer:
        writer.write(sequence.SerializeToString())
        writer.write(b"no example")
    assert commands.succeed("head", tmp_path / "x")["records"] == [
        {"id": [7], "x": [[1.5], [2.5]]},
        "no example",
    ]


def test_a_failure_shows_only_the_users_frames_unless_asked(dataset, tmp_path):
    (tmp_path / "hook.py").write_text(
        "print('noise')\ndef prepare_data(f, name):\n    return 1 / 0\n"
    )
    arguments = [
        "convert",
        dataset.parent / "in.tar",
        tmp_path / "out",
        "--hook",
        tmp_path / "hook.py",
    ]
    done = commands.run(*arguments, "--json")
    assert done.returncode == 1 and "ZeroDivisionError" in json.loads(done.stdout)["error"]
    assert done.stderr.count('File "') == 1 and "\x1b" not in done.stderr
    assert "task.py" in commands.run(*arguments, "--debug").stderr


def test_a_terminal_gets_a_bar_with_the_rate_and_the_time_left(tmp_path):
    tar = write_tar(tmp_path / "in.tar", [(f"{i}.png", b"") for i in range(60)])
    (tmp_path / "hook.py").write_text(
        "import time\nprepare_data = lambda f, n: time.sleep(0.02) or b''"
    )
    ours, theirs = pty.openpty()
    command = ["dataprep", "convert", tar, tmp_path / "out", "--hook", tmp_path / "hook.py"]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    assert all(text in shown.decode() for text in ("━", "of 60 inputs", "/s", "left"))


def test_help_imports_nothing_heavy():
    script = (
        "import sys, jobs.cli; jobs.cli.main(['--help'], standalone_mode=False);"
        "heavy = {'numpy', 'pyarrow', 'tensorflow', 'rich', 'pyspark'};"
        "sys.exit(sorted(heavy & set(sys.modules)) or 0)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")
