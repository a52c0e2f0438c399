"""Each extra alone: its public names import, and its first documented example runs.

An environment is made of links to just the installed packages that the extra requires, which is
what pip would install, without minutes of unpacking.
"""

import collections
import functools
import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pytest
from packaging.requirements import Requirement

from readers import open_reader
from readers.io import storage
from tests.archives import sorted_files, write_tar
from tests.odps.projects import server  # noqa: F401
from tests.readers.io.stores import servers
from tests.readers.tables.lakehouse.tables import IcebergTable, days
from tests.stored import examples_of, read_all
from tests.test_docs import ROOT, blocks, named_files, run_block  # noqa: F401

pytestmark = pytest.mark.system

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# The public names that need an extra. All others must import without one.
NEEDS = {
    "spark": ["dataprep.register_spark_formats", "dataprep.read_dataframe"],
    "odps": ["readers.odps"],
    "torch": ["readers.torch"],
    "train": ["readers.tensorflow", "trainer.callbacks", "trainer.layers"],
}
IMPORT_ALL = """
import importlib, sys
from tests import public

for name in set(public.MODULES) - set(sys.argv):
    module = importlib.import_module(name)
    for member in module.__all__:
        if f"{name}.{member}" not in sys.argv:
            getattr(module, member)
"""


def required(texts):
    """Return the installed distributions that these requirements bring."""
    found, seen, waiting = {}, set(), [(text, "") for text in texts]
    while waiting:
        text, asked_by = waiting.pop()
        wanted = Requirement(text)
        if text not in seen and (not wanted.marker or wanted.marker.evaluate({"extra": asked_by})):
            seen.add(text)
            one = importlib.metadata.distribution(wanted.name)
            found[one.name] = one
            waiting += [(t, extra) for t in one.requires or () for extra in ("", *wanted.extras)]
    return list(found.values())


def environment(folder, extra):
    """Return the variables under which `python` and `dataprep` are those of `pip install
    ".[extra]"`.
    """
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True, timeout=60)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (site / "checkout.pth").write_text(str(ROOT))
    for one in required(PROJECT["dependencies"] + PROJECT["optional-dependencies"].get(extra, [])):
        tops = collections.defaultdict(list)
        for file in one.files:
            tops[file.parts[0]].append(file)
        for top in tops.keys() - {"..", "__pycache__"}:
            # Several distributions share a namespace package, such as `google`.
            shared = not one.locate_file(top).joinpath("__init__.py").exists()
            for path in tops[top] if shared else [top]:
                if not (site / path).exists():
                    (site / path).parent.mkdir(parents=True, exist_ok=True)
                    (site / path).symlink_to(one.locate_file(path))
    python = folder / "bin" / "python"
    (folder / "bin" / "dataprep").write_text(f"#!{python}\nfrom jobs.cli import main\nmain()\n")
    (folder / "bin" / "dataprep").chmod(0o755)
    variables = {"PATH": f"{folder}/bin:{os.environ['PATH']}", "PYSPARK_PYTHON": str(python)}
    left_out = [name for other, names in NEEDS.items() if other != extra for name in names]
    run_block("bash", f"python -c '{IMPORT_ALL}' {' '.join(left_out)}", folder, variables)
    others = {"pyspark": "spark", "odps": "odps", "tensorflow": "train", "torch": "torch"}
    assert {others[name] for name in others if (site / name).exists()} <= {extra}
    return variables


def first_block(page, holding, languages="bash|python"):
    return next(block for block in blocks(ROOT / "docs" / page, languages) if holding in block[1])


@pytest.mark.parametrize(
    ("extra", "steps"),
    [
        ("", [("converting.md", "dataprep convert")]),
        ("spark", [("spark-dataframes.md", "pyspark")]),
        ("train", [("training.md", "dataprep train")]),
        ("torch", [("frameworks.md", "points.csv"), ("frameworks.md", "TaskDataset")]),
        ("delta", [("lakehouse.md", "write_deltalake"), ("lakehouse.md", "dataprep convert")]),
        ("k8s", [("kubernetes.md", "k8s render")]),
    ],
    ids=lambda value: (value or "none") if isinstance(value, str) else "",
)
def test_an_extra_runs_its_first_example(extra, steps, named_files, tmp_path):  # noqa: F811
    variables = environment(tmp_path / "env", extra)
    folder = shutil.copytree(named_files, tmp_path / "work")
    for page, holding in steps:
        run_block(*first_block(page, holding), folder, variables)


def test_odps_runs_its_first_example(server, tmp_path):  # noqa: F811
    columns = {"user": [1, 2], "item": [3, 4], "clicked": [0, 1]}
    rows, types = {"ds=20240301": pa.table(columns)}, dict.fromkeys(columns, "bigint")
    url = server.create(types, rows, keys={"ds": "string"}, name="clicks")
    command = first_block("odps.md", "dataprep convert", "sh")[1].splitlines()[0]
    variables = environment(tmp_path / "env", "odps")
    run_block("bash", command.replace("odps://shop/clicks", url), tmp_path, variables)
    assert [example["item"] for example in examples_of(tmp_path / "clicks")] == [[3], [4]]


def test_iceberg_reads_a_folder(tmp_path):
    table = IcebergTable(tmp_path, str(tmp_path / "warehouse"))
    table.append(days(0, 2))
    variables = environment(tmp_path / "env", "iceberg")
    run_block("bash", f"dataprep convert {table.path} out --columns id", tmp_path, variables)
    assert [example["id"] for example in examples_of(tmp_path / "out")] == [[n] for n in range(8)]


@pytest.mark.parametrize(
    ("extra", "store"),
    [
        ("s3", servers.seaweedfs),
        ("gcs", servers.gcs_emulator),
        ("azure", servers.azurite),
        ("oss", servers.oss_server),
    ],
)
def test_a_store_runs_its_first_example(extra, store, tmp_path):
    variables = environment(tmp_path / "env", extra)
    commands = first_block("stores.md", "dataprep convert", "sh")[1]
    with store(tmp_path) as bucket:
        tar = write_tar(tmp_path / "a.tar", sorted_files(3))
        storage.write_bytes(f"{bucket}/raw/a.tar", tar.read_bytes())
        run_block("bash", commands.replace("s3://bucket", bucket), tmp_path, variables)
        assert len(read_all(open_reader(f"{bucket}/shards"))) == 3


def test_http_reads_a_web_address(tmp_path):
    variables = environment(tmp_path / "env", "http")
    (tmp_path / "a.csv").write_text("n,m\n1,2\n")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with servers.serving(ThreadingHTTPServer(("127.0.0.1", 0), handler)) as address:
        run_block("bash", f"dataprep convert {address}/a.csv out", tmp_path, variables)
    assert examples_of(tmp_path / "out") == [{"n": [1], "m": [2]}]
