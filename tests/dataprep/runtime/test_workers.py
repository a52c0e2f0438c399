"""Workers that hang, leak or are left behind, and what they print."""

import os
import signal
import subprocess
import sys

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataprep
from dataprep.conversion.job import ConvertTask
from dataprep.conversion.tasks.rejection import after_crash
from dataprep.runtime.processes import Crash, cpu_quotas
from readers import DataprepError, open_reader
from readers.examples import decode_record
from tests import faults
from tests.archives import write_tar
from tests.stored import read_all

pytestmark = pytest.mark.timeout(240)

STUCK = """
import re, subprocess

def prepare_data(file, name):
    if name == "stuck":
        sleep = ["sleep", "300"]
        children = [subprocess.Popen(sleep), subprocess.Popen(sleep, start_new_session=True)]
        with open(f"{HERE}/writing", "w") as pids:
            print(os.getpid(), *(child.pid for child in children), file=pids)
        os.rename(f"{HERE}/writing", f"{HERE}/pids")
        re.match("(a+)+$", "a" * 60 + "b")  # C code, which heeds no signal handler.
    return {"name": name}
"""


@pytest.fixture
def stuck(tmp_path, hook_file):
    """Provide a tar, a hook that hangs on one of its files, and the processes that the hook has
    left.
    """

    def left():
        pids = map(int, (tmp_path / "pids").read_text().split())
        found = (p for p in psutil.process_iter(["status"]) if p.info["status"] != "zombie")
        return set(pids) & {process.pid for process in found}

    tar = write_tar(tmp_path / "in.tar", [(name, b"") for name in ("a", "stuck", "b")])
    return tar, hook_file(STUCK), left


def names_in(out):
    return [decode_record(record)["name"][0].decode() for record in read_all(open_reader(out))]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_no_process_outlives_the_driver(tmp_path, out, stuck, how):
    tar, hook, left = stuck
    with faults.start("convert", tar, out, "--hook", hook, "--workers", 1) as job:
        faults.wait_for((tmp_path / "pids").exists)
        assert len(left()) == 3
        os.killpg(job.pid, getattr(signal, how))
        job.wait(60)
        faults.wait_for(lambda: not left(), 30)
        job.log.seek(0)
        assert how != "SIGINT" or "The hook was working on stuck." in job.log.read()


@pytest.mark.slow
def test_a_hook_that_hangs_fails_or_rejects_that_input(out, stuck):
    tar, hook, left = stuck
    with pytest.raises(DataprepError, match=r"hung on stuck: it took over 2 s \(--input-timeout\)"):
        dataprep.convert(tar, out, hook=hook, input_timeout=2, workers=1)
    dataprep.convert(tar, out, hook=hook, input_timeout=2, workers=1, on_error="skip")
    assert names_in(out) == ["a", "b"]
    assert [entry["name"] for entry in open_reader(out).rejected()] == ["stuck"]
    assert not left()


LEAK = """
calls = 0

def leak():
    global calls
    calls += 1
    if calls > int(os.environ["MOST_CALLS"]):
        os.kill(os.getpid(), 9)  # As the kernel does when memory runs out.
"""


@pytest.mark.slow
def test_a_hook_that_leaks_has_no_good_input_rejected(tmp_path, out, hook_file, monkeypatch):
    hook = """
def prepare_data(file, name):
    leak()
    if name == "crash":
        os.abort()
    if name == "raise":
        raise ValueError("bad")
    yield {"name": name}
"""
    names = ["a", "raise", "b", "c", "d", "crash", "e"]
    monkeypatch.setenv("MOST_CALLS", "3")
    tar = write_tar(tmp_path / "in.tar", [(name, b"") for name in names])
    dataprep.convert(tar, out, hook=hook_file(LEAK + hook), workers=1, on_error="skip")
    assert names_in(out) == list("abcde")
    raised, crashed = open_reader(out).rejected()
    assert raised["name"] == "raise" and "ValueError: bad" in raised["error"]
    assert crashed["name"] == "crash" and "SIGABRT" in crashed["error"]


@pytest.mark.slow
def test_rows_that_were_kept_across_a_crash_keep_their_types(tmp_path, hook_file, monkeypatch):
    table = pa.table(
        {
            "at": pa.array([1, 2, 3], pa.timestamp("ns")),
            "counts": pa.array([[("k", n)] for n in range(3)], pa.map_(pa.string(), pa.int8())),
        }
    )
    pq.write_table(table, source := tmp_path / "rows.parquet")
    hook = hook_file(LEAK + "def prepare_data(row):\n    leak()\n    return row")
    monkeypatch.setenv("MOST_CALLS", "2")
    dataprep.convert(source, tmp_path / "leaky", hook=hook, workers=1)
    dataprep.convert(source, tmp_path / "plain", workers=1)
    leaky, plain = open_reader(tmp_path / "leaky"), open_reader(tmp_path / "plain")
    assert read_all(leaky) == read_all(plain)
    assert leaky.metadata.schema == plain.metadata.schema


@pytest.mark.parametrize(
    ("places", "blamed"),
    [
        ([4, 4], []),
        ([4, 4, 4], [4]),
        ([4, 4, 4, 7, 7], [4, 7]),
        ([3, 3, *range(6, 90, 3)], []),
        ([None] * 4, None),
        ([9, 1, 2, 1, 2], None),
    ],
)
def test_which_crashes_blame_an_input_and_which_end_the_job(places, blamed):
    task, crashes = ConvertTask(0, 100, []), []
    for place in places:
        crashes.append(Crash("died", place))
        task = after_crash(task, crashes)
    assert (task and [place for place, _ in task.crashes]) == blamed


@pytest.mark.parametrize(
    ("files", "quotas"),
    [
        ({"pod/box/cpu.max": "max 100000", "pod/cpu.max": "150000 100000"}, [2]),
        ({"cpu.max": "50000 100000"}, [1]),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, [3]),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_a_containers_cpu_quota_is_found(tmp_path, files, quotas):
    for name, text in {**files, "membership": "0::/pod/box\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quotas(tmp_path, tmp_path / "membership") == quotas


@pytest.mark.parametrize("debug", [False, True])
def test_start_up_lines_are_shown_only_with_debug(tmp_path, debug):
    noise = "WARNING: All log messages before absl::InitializeLog() is called\n"
    (tmp_path / "noisy.py").write_text(f"import os; os.write(2, b{noise + 'real news'!r})")
    code = f"from dataprep.runtime.output import *; set_debug({debug}); import_quietly('noisy', '')"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert done.stderr.strip() == noise * debug + "real news"
