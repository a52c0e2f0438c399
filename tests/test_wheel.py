"""The wheel, installed in a new environment outside the checkout, with no extras."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.archives import sorted_files, write_tar
from tests.stored import examples_of

ROOT = Path(__file__).parent.parent
PACKAGES = ("readers", "dataprep", "trainer", "jobs")


@pytest.mark.system
@pytest.mark.timeout(600)
def test_the_base_install_converts_and_reads_with_no_tensorflow_spark_or_java(tmp_path):
    def run(*command, check=True):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
        assert (done.returncode == 0) == check, done.stderr
        return done.stdout if check else done.stderr

    for package in PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / "source" / package)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./source")
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    shutil.rmtree(tmp_path / "source")
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    pip = (sys.executable, "-m", "pip", "--python", "env/bin/python")
    run(*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", wheel)

    files = sorted_files(20)
    write_tar(tmp_path / "in.tgz", files, "w:gz")
    (tmp_path / "in.csv").write_text("id;x\n007;1\n")
    dataprep = "env/bin/dataprep"
    run(dataprep, "convert", "in.tgz", "out")
    run(dataprep, "convert", "in.csv", "table")
    assert [example["data"] for example in examples_of(tmp_path / "out")] == [[d] for _, d in files]
    assert examples_of(tmp_path / "table") == [{"id": [b"007"], "x": [1]}]
    assert json.loads(run(dataprep, "verify", "out", "--json"))["records"] == 20
    run(dataprep, "report", "out", "--output", "report.html")
    script = "import readers; print(len(readers.RandomAccess('out')))"
    assert run("env/bin/python", "-c", script) == "20\n"
    for job in ("convert", "train"):
        assert Path(run(dataprep, "job-path", job).strip()).is_relative_to(tmp_path / "env")
    model = ROOT / "examples" / "mnist.py"
    for extra, arguments in {
        "spark": ("convert", "in.tgz", "other", "--engine", "spark"),
        "train": ("train", "--model", model, "--data", "out", "--output", "model"),
        "odps": ("inspect", "odps://project/table"),
        "s3": ("inspect", "s3://bucket/key"),
    }.items():
        message = run(dataprep, *arguments, check=False)
        assert f'pip install ".[{extra}]"' in message and len(message.splitlines()) == 1
