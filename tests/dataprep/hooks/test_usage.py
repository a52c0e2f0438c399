"""After any change to what a hook used, an update gives what a fresh conversion would."""

import contextlib
import shelve
import sqlite3
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataprep
from readers import DataprepError
from tests.stored import examples_of, manifest_of


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def as_text(path):
    return lambda value: write(path, str(value))


def as_side_file(value):
    if value == 22:
        write("side/a.txt", "")


def as_database(value):
    with contextlib.closing(sqlite3.connect("labels.db")) as database, database:
        database.execute(f"pragma user_version = {value}")


def as_shelf(value):
    with shelve.open("shelf") as shelf:
        shelf["v"] = value


def as_table(value):
    Path("meta").mkdir(exist_ok=True)
    pq.write_table(pa.table({"v": [value]}), "meta/t.parquet")


def as_module(folder):
    return lambda value: write(f"{folder}/my_library.py", f"V = {value}")


def as_distribution(value):
    for old in Path("site-packages").glob("*.dist-info"):
        old.rename(f"site-packages/other_name-{value}.0.dist-info")
    write(f"site-packages/other_name-{value}.0.dist-info/RECORD", "my_library.py,,\n")
    as_module("site-packages")(value)


def as_file_of_a_library(value):
    write("site-packages/my_library.py", "V = int(open('v.txt').read())")
    write("v.txt", str(value))


CASES = {
    "exists": ("22 if Path('side', name[0] + '.txt').exists() else 1", as_side_file),
    "glob": ("22 if __import__('glob').glob(f'side/{name[0]}.txt') else 1", as_side_file),
    "access": ("22 if os.access(f'side/{name[0]}.txt', os.R_OK) else 1", as_side_file),
    "sqlite": (
        "sqlite3.connect('file:labels.db?mode=ro', uri=True).execute('pragma user_version')"
        ".fetchone()[0]",
        as_database,
    ),
    "shelf": ("shelve.open('she' + 'lf', 'r')['v']", as_shelf),
    "named for C": ("pq.read_table('meta/t.parquet')['v'][0].as_py()", as_table),
    "thread": (
        "int(ThreadPoolExecutor().submit(Path('v' + '.txt').read_text).result())",
        as_text("v.txt"),
    ),
    "dash": ("int(Path(HERE, 'label-packages', 'v').read_text())", as_text("label-packages/v")),
    "editable": ("__import__('my_library').V", as_module("own")),
    "unversioned": ("__import__('my_library').V", as_module("site-packages")),
    "upgraded": ("importlib.import_module('my_library').V", as_distribution),
    "library's file": ("__import__('my_library').V", as_file_of_a_library),
}
HOOK = """
    import importlib, shelve, sqlite3, subprocess, tempfile
    import pyarrow.parquet as pq
    from concurrent.futures import ThreadPoolExecutor
    from pathlib import Path
    def prepare_data(file, name):
        return {{"v": {}}}
"""


@pytest.fixture
def update(tmp_path, out, monkeypatch):
    """Update the output from one file, in the test's folder, as a new process would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    for folder in ("temporary", "own", "site-packages"):
        Path(folder).mkdir()
        monkeypatch.syspath_prepend(tmp_path / folder)
    write("src/a.jpg", "x")

    def run(hook):
        try:
            return dataprep.convert("src", out, hook=hook, update=True, workers=1)
        finally:
            sys.modules.pop("my_library", None)

    return run


@pytest.mark.parametrize(("value", "store"), CASES.values(), ids=CASES)
def test_a_change_is_seen_and_no_change_redoes_nothing(out, hook_file, update, value, store):
    store(1)
    update(hook := hook_file(HOOK.format(value)))
    assert update(hook).action == "nothing"
    store(22)
    assert "which the hook uses, changed" in update(hook).reasons[0]
    assert examples_of(out) == [{"v": [22]}]


def test_a_hook_that_is_installed_is_watched_too(out, update):
    write("site-packages/my_library.py", "def hook(f, n): return {'v': open('v.txt').read()}")
    for text in ("old", "new"):
        write("v.txt", text)
        update(__import__("my_library").hook)
    assert examples_of(out) == [{"v": [b"new"]}]


def test_a_change_in_sqlites_log_is_seen(out, hook_file, update):
    hook = hook_file(HOOK.format(CASES["sqlite"][0]))
    with contextlib.closing(sqlite3.connect("labels.db")) as database:
        database.execute("pragma journal_mode = wal")
        for value in (1, 2):
            database.execute(f"pragma user_version = {value}")
            update(hook)
    assert examples_of(out) == [{"v": [2]}]
    assert update(hook).action == "nothing"  # Closing has only moved the log into the file.


def test_a_file_that_changes_during_the_run_stops_it(out, hook_file, update):
    write("src/b.jpg", "y")
    write("v.txt", "old")
    write("next.txt", "newer")
    hook = hook_file("""
        import ctypes
        def prepare_data(file, name):
            with open("v.txt") as value:
                ctypes.CDLL(None).rename(b"next.txt", b"v.txt")  # As another program would.
                return {"v": value.read()}
    """)
    with pytest.raises(DataprepError, match=r"v\.txt, which the hook uses") as caught:
        update(hook)
    assert caught.value.kind == "changed" and not (out / "manifest.json").exists()
    update(hook)
    assert examples_of(out) == [{"v": [b"newer"]}] * 2


@pytest.mark.slow
def test_a_worker_records_only_the_packages_that_the_hook_imports(out, update):
    import click

    def hook(file, name):
        import PIL

        return {"v": f"{click.__name__} {PIL.__name__}"}

    update(hook)
    used = manifest_of(out)["conversions"][0]["origin"]["hook"]["used"]
    assert [one for one in used if "package" in one] == ["package PIL", "package click"]
    assert update(hook).action == "nothing"


@pytest.mark.parametrize(
    "place",
    [
        "tempfile.mkdtemp(dir='.') + '/out.wav'",
        "tempfile.gettempdir() + '/out.wav'",
        "'out' + '.wav'",
    ],
)
def test_files_made_during_the_run_are_no_inputs(hook_file, update, place):
    hook = hook_file(f"""
        import subprocess, tempfile
        def prepare_data(file, name):
            os.makedirs("cache", exist_ok=os.path.isdir("cache"))
            assert not os.path.exists(path := {place})
            time.sleep(0.02)
            subprocess.run(["cp", "src/" + name, path], check=True)
            with open(path, "rb") as made:
                record = {{"v": made.read()}}
            subprocess.run(["rm", path], check=True)
            return record
    """)
    update(hook)
    assert update(hook).action == "nothing"


def test_editing_a_comment_redoes_nothing(hook_file, update):
    for comment, value, action in (
        ("a", 1, "create"),
        ("b\n\n", 1, "nothing"),
        ("b", 2, "overwrite"),
    ):
        hook_file(f"# {comment}\nW = 0", "sibling.py")
        write("own/my_library.py", f"# {comment}\nV = {value}")
        hook = hook_file(
            f"# {comment}\nimport my_library, sibling\n"
            "def prepare_data(file, name): return {'v': my_library.V + sibling.W}"
        )
        assert update(hook).action == action
