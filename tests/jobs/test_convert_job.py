import json
import os
import shutil
import subprocess
import sys

import pytest

from jobs.convert import from_elasticdl
from tests import commands
from tests.archives import sorted_files, write_tar
from tests.faults import wait_for
from tests.stored import file_records, tree

HOOK = """
import os
from helpers.names import shout

SUFFIX = open(os.path.join(os.path.dirname(__file__), "suffix.txt")).read()

def prepare_data_for_a_single_file(file, name):
    if os.environ.get("KILL_AT") == name and not os.path.exists(os.environ["KILLED"]):
        open(os.environ["KILLED"], "w").close()
        import psutil
        next(p for p in psutil.Process().parents() if p.name() == "java").kill()
    return shout(name).encode() + file.read() + SUFFIX.encode()
"""


@pytest.fixture
def work(tmp_path):
    """Return a working folder whose own modules have our packages' names."""
    (tmp_path / "code" / "helpers").mkdir(parents=True)
    (tmp_path / "code" / "hook.py").write_text(HOOK)
    (tmp_path / "code" / "suffix.txt").write_text("!")
    (tmp_path / "code" / "helpers" / "names.py").write_text("shout = str.upper")
    for folder in (tmp_path, tmp_path / "code"):
        (folder / "jobs").mkdir()
        for name in ("trainer.py", "readers.py", "dataprep.py", "jobs/__init__.py"):
            (folder / name).write_text("raise SystemExit('the wrong module')")
    write_tar(tmp_path / "in.tgz", sorted_files(300), "w:gz")
    return tmp_path


def test_elasticdl_flags_and_their_defaults():
    theirs = ["--training_data_tar_file=a.tar", "--output_dir", "out", "--model_file", "m.py"]
    assert " ".join(from_elasticdl([*theirs, "--overwrite"])) == (
        "--flat --hook m.py --workers 2 --records-per-file 1024 --overwrite -- a.tar out"
    )
    assert from_elasticdl(["a.tar", "out"]) == ["a.tar", "out"]


def test_missing_java_is_said_plainly(work):
    environment = {**os.environ, "JAVA_HOME": str(work)}
    message = commands.fail(
        "convert", "in.tgz", "out", "--engine", "spark", cwd=work, env=environment
    )
    assert "Spark needs Java 17" in message
    assert not (work / "out").exists()


@pytest.mark.slow
@pytest.mark.system
@pytest.mark.timeout(600)
def test_all_engines_write_the_same_bytes_though_an_executor_is_lost(work):
    options = ["--hook", "code/hook.py", "--flat", "--records-per-file", "70"]
    commands.succeed("convert", "in.tgz", "local", *options, cwd=work)
    records = [r for shard in sorted((work / "local").iterdir()) for r in file_records(shard)]
    assert records == [name.upper().encode() + data + b"!" for name, data in sorted_files(300)]

    commands.succeed("convert", "in.tgz", "spark", *options, "--master", "local[2]", cwd=work)
    assert tree(work / "spark") == tree(work / "local")

    command = [
        *("spark-submit", "--master", "local-cluster[2,1,2048]"),
        *("--conf", "spark.speculation=true", "--conf", "spark.speculation.quantile=0.1"),
        *("--conf", f"spark.executorEnv.KILL_AT={sorted_files(300)[200][0]}"),
        *("--conf", f"spark.executorEnv.KILLED={work}/killed"),
        commands.succeed("job-path", "convert")["path"],
        *("--training_data_tar_file", "in.tgz", "--output_dir", "cluster"),
        *("--model_file", "code/hook.py", "--records_per_file", "70", "--json"),
    ]
    with subprocess.Popen(command, cwd=work, stdout=subprocess.PIPE, text=True) as job:
        try:
            # Once the driver has read the hook, it goes: executors have only what they are sent.
            wait_for(
                lambda: job.poll() is not None or (work / "cluster/_staging/job.json").exists()
            )
            shutil.rmtree(work / "code")
            output = job.communicate(timeout=400)[0]
        finally:
            job.kill()
    assert job.returncode == 0, output
    assert json.loads(output.splitlines()[-1])["records"] == 300
    assert (work / "killed").exists()
    assert tree(work / "cluster") == tree(work / "local")


@pytest.mark.slow
@pytest.mark.system
def test_a_context_without_a_session_is_used_and_left_running(tmp_path):
    write_tar(tmp_path / "in.tgz", sorted_files(30), "w:gz")
    script = """
import dataprep, pyspark
with pyspark.SparkContext("local[2]") as context:
    print(dataprep.convert("in.tgz", "out", engine="spark").records, context.range(5).sum())
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert done.stdout == "30 10\n", done.stderr
