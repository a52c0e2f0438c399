"""Runs each page's `bash` and `python` blocks in order, in a folder with the files that they name.

A block that needs a cluster, a warehouse or the reader's own files is marked `sh` or `text`.
A block whose first line is `# NAME.py` is saved under that name instead of being run.
"""

import os
import re
import runpy
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import dataprep

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, languages="bash|python"):
    return re.findall(rf"^```({languages})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_block(language, code, folder, variables=None):
    shell = ["bash", "-euo", "pipefail"] if language == "bash" else ["python"]
    environment = os.environ | (variables or {})
    done = subprocess.run(
        [*shell, "-c", code],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, f"{code}\n{done.stderr[-3000:]}"


def download_gpt2_tokenizer():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("openai-community/gpt2", "tokenizer.json")
    except OSError as error:
        pytest.skip(f"the Hugging Face Hub can't be reached: {error}")


@pytest.fixture(scope="module")
def named_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    demo_tar = folder / "demo-output" / "digits.tar"
    demo_tar.parent.mkdir()
    runpy.run_path(ROOT / "examples" / "demo.py")["write_tar"](demo_tar)
    with (
        tarfile.open(demo_tar) as every,
        tarfile.open(folder / "digits.tar.gz", "w:gz") as some,
    ):
        for member in every.getmembers()[::8]:
            some.addfile(member, every.extractfile(member))
    for name in ("mnist-train.tar.gz", "mnist-test.tar.gz"):
        shutil.copy(folder / "digits.tar.gz", folder / name)
    (folder / "hook.py").write_text(blocks(ROOT / "docs" / "hooks.md")[0][1])
    shutil.copytree(ROOT / "examples", folder / "examples")
    return folder


@pytest.mark.system
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_commands_run(page, named_files, tmp_path):
    folder = shutil.copytree(named_files, tmp_path / "work")
    if page.name == "clusters.md":  # It goes on from training.md.
        model = folder / "examples" / "mnist.py"
        dataprep.convert(folder / "digits.tar.gz", folder / "train-data", hook=model)
    if page.name == "recipes.md":
        download_gpt2_tokenizer()
    for language, code in blocks(page):
        if named := re.match(r"# ([\w-]+\.py)\n", code):
            (folder / named[1]).write_text(code)
        else:
            run_block(language, code, folder)


@pytest.mark.system
def test_the_demo_learns_the_digits(tmp_path):
    demo = [sys.executable, ROOT / "examples" / "demo.py"]
    done = subprocess.run(demo, cwd=tmp_path, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr[-3000:]
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", done.stdout)[1]) > 90


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    for path, heading in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
