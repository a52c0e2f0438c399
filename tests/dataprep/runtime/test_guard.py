"""Nothing that is made after an interrupt counts as done."""

import contextlib
import os
import signal
import subprocess
import time

import psutil
import pytest

import dataprep
from dataprep.runtime import guard
from tests import faults
from tests.archives import write_tar
from tests.stored import records_of

pytestmark = pytest.mark.timeout(240)


def test_the_worker_dies_before_its_subprocess(tmp_path, monkeypatch):
    """With a pause after each signal, a worker that outlived its child would have time to save."""
    worker = subprocess.Popen(
        ["sh", "-c", "sleep 100; : > saved"],
        cwd=tmp_path,
        env={**os.environ, "GUARDED": "1"},
        process_group=0,
    )
    faults.wait_for(psutil.Process(worker.pid).children)
    (child,), kill = psutil.Process(worker.pid).children(), os.kill
    monkeypatch.setattr(guard, "_marked", lambda mark: {child.pid})
    with monkeypatch.context() as slowed:
        slowed.setattr(os, "kill", lambda *order: (kill(*order), time.sleep(0.1)))
        guard._kill_family(worker.pid, "GUARDED")
    assert worker.wait(30) == -signal.SIGKILL and not (tmp_path / "saved").exists()
    faults.wait_for(lambda: not is_alive(child), 30)


# Stands for ffmpeg, which logs as it goes. The first run goes on until it is stopped.
CHATTY = """
import subprocess

def prepare_data(file, name):
    script = '''printf FIRST
        [ -e ticks ] || while :; do echo tick >&2; echo $PPID >> ticks; sleep 0.02; done
        printf SECOND'''
    return subprocess.run(script, shell=True, cwd=HERE, stdout=subprocess.PIPE).stdout
"""


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "how"),
    [
        *(("local", how) for how in ("SIGINT", "SIGTERM", "SIGHUP", "SIGKILL")),
        *(pytest.param("spark", how, marks=pytest.mark.system) for how in ("SIGINT", "SIGKILL")),
    ],
)
def test_a_cut_record_is_never_saved_however_slow_the_guard(tmp_path, out, hook_file, engine, how):
    tar, hook = write_tar(tmp_path / "in.tar", [("a", b"")]), hook_file(CHATTY)

    def ticks():
        return (tmp_path / "ticks").read_text().split() if (tmp_path / "ticks").exists() else []

    options = ("--hook", hook, "--workers", 1, "--engine", engine)
    with faults.start("convert", tar, out, *options) as job:
        faults.wait_for(ticks)
        worker = psutil.Process(int(ticks()[0]))
        parent = worker.parent()
        (guardian,) = (one for one in parent.children() if "dataprep-guard" in one.cmdline())
        guardian.suspend()
        try:
            os.killpg(job.pid, getattr(signal, how))
            if (engine, how) != ("local", "SIGINT"):  # Then the parent waits for the guard.
                faults.wait_for(lambda: not is_alive(parent), 60)
            enough = len(ticks()) + 10
            faults.wait_for(lambda: len(ticks()) > enough or faults.notes_in(str(out)), 60)
        finally:
            guardian.resume()
        job.wait(60)
        faults.wait_for(lambda: not is_alive(worker), 60)
    assert not faults.notes_in(str(out))
    dataprep.convert(tar, out, hook=hook, workers=1)
    assert records_of(out) == [b"FIRSTSECOND"]
