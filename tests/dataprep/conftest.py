import textwrap

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.archives import sorted_files, write_tar


@pytest.fixture
def files():
    return sorted_files(120)


@pytest.fixture
def tar(tmp_path, files):
    return write_tar(tmp_path / "in.tar", files)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def hook_file(tmp_path):
    """Write a hook file from its text. In it, `HERE` is the test's folder.

    `flag(NAME)` tells whether a file is there. Like a service's answer, that is not tracked.
    """
    start = f"import os, time; HERE = {str(tmp_path)!r}\n"
    start += "def flag(name): import posix; return posix.access(f'{HERE}/{name}', 0)\n"

    def write(text, name="hook.py"):
        path = tmp_path / "code" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(start + textwrap.dedent(text))
        return path

    return write


@pytest.fixture
def parquet(tmp_path):
    """Write a Parquet file from a table or a dict of columns."""

    def write(columns, name="in.parquet", **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), tmp_path / name, **options)
        return tmp_path / name

    return write
