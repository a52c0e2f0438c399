"""Kills conversions at random points, resumes them, and compares them with an undisturbed one.

The tests run a few kills. `python -m tests.faults` runs 50, over both engines, on disk and on S3.
"""

import contextlib
import os
import random
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from readers import DataprepError, open_reader
from readers.io import storage
from tests import commands
from tests.archives import sorted_files, write_tar
from tests.stored import read_all, timeless, tree

HOOK = """
import time

def prepare_data(file, name):
    time.sleep(0.003)
    data = file.read()
    if len(data) % 50 == 0:
        raise ValueError("a bad file")
    return [{"name": name, "data": data, "copy": copy} for copy in range(len(data) % 3)]
"""
OPTIONS = (
    "--shuffle --shuffle-memory 50kB --split train=0.8,val=0.2 "
    "--on-error skip --records-per-file 90"
)


@contextlib.contextmanager
def start(*arguments):
    """Start a running `dataprep`. At the end, whatever is left of it and its children is killed."""
    command = ["dataprep", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as log:
        job = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        job.log = log
        try:
            yield job
        finally:
            for process in [*descendants(job), job]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            job.wait()


def descendants(job):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(job.pid).children(recursive=True) if job.poll() is None else []
    return []


def wait_for(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def stored_files(out):
    return {
        file.path[len(out) + 1 :]: timeless(storage.read_bytes(file.path))
        for file in storage.walk(out)
    }


def notes_in(out):
    staging = f"{out}/_staging"
    folders = [name for name in storage.names_in(staging) if len(name) == 16]
    return sum(n.endswith(".json") for f in folders for n in storage.names_in(f"{staging}/{f}"))


def workers_of(job):
    found = []
    for process in descendants(job):
        with contextlib.suppress(psutil.Error):
            found += [process] * ("dataprep.runtime.worker" in process.cmdline())
    return found


def kill_once(arguments, out, numbers):
    """Kill the job or a worker some tasks on. Gives what was killed, and if the job ended."""
    target = notes_in(out) + numbers.randint(0, 45)
    with start(*arguments) as job:
        wait_for(lambda: job.poll() is not None or (notes_in(out) >= target and workers_of(job)))
        time.sleep(numbers.random() * 0.05)
        victim, workers = (
            numbers.choice(["driver", "driver and workers", "worker"]),
            workers_of(job),
        )
        if victim == "worker" and workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                numbers.choice(workers).kill()
            job.wait(250)
        elif job.poll() is None:
            orphans = descendants(job)
            job.send_signal(signal.SIGKILL)
            for process in orphans if victim == "driver and workers" else ():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            job.wait()
            wait_for(lambda: not any(map(is_running, orphans)))
            return victim, False
        job.log.seek(0)
        assert job.returncode == 0, job.log.read()
        return victim if workers else None, True


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def run_faults(folder, engine, bucket, kills, seed):
    """Return the number of kills that were made."""
    tar = write_tar(folder / "in.tgz", sorted_files(600, size=100), "w:gz")
    (folder / "hook.py").write_text(HOOK)
    options = ["--hook", folder / "hook.py", *OPTIONS.split()]
    commands.succeed("convert", tar, folder / "undisturbed", *options)
    expected, records = tree(folder / "undisturbed"), read_all(open_reader(folder / "undisturbed"))
    numbers, made = random.Random(seed), 0
    while made < kills:
        out = f"{bucket or folder}/out-{made}-{os.urandom(4).hex()}"
        arguments = ["convert", tar, out, *options, "--engine", engine]
        finished = False
        while not finished and made < kills:
            victim, finished = kill_once(
                [*arguments, "--workers", numbers.randint(1, 3)], out, numbers
            )
            made += victim is not None
            try:
                assert read_all(open_reader(out)) == records
                finished = not storage.names_in(f"{out}/_staging")
            except DataprepError as error:
                assert not finished and any(
                    w in str(error) for w in ("unfinished", "no such", "no files")
                )
        if not finished:
            done = commands.run(*arguments)
            assert done.returncode == 0 or "already exists" in done.stderr, done.stderr
        assert stored_files(out) == expected
    return made


if __name__ == "__main__":
    from tests import conftest  # noqa: F401  Keeps Spark on loopback.
    from tests.s3 import s3_bucket

    with s3_bucket() as url:
        plan = [("local", None, 26), ("local", url, 12), ("spark", None, 8), ("spark", url, 4)]
        for seed, (engine, bucket, kills) in enumerate(plan):
            with tempfile.TemporaryDirectory() as scratch:
                made = run_faults(Path(scratch), engine, bucket, kills, seed)
            print(
                f"{engine}, {'S3' if bucket else 'disk'}: {made} kills, all byte-identical",
                flush=True,
            )
