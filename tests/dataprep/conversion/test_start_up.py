"""What keeps a conversion's fixed costs low, and what must hold in spite of it."""

import subprocess
import sys

import pytest

import dataprep

pytestmark = pytest.mark.timeout(120)


def modules_after(script, *arguments):
    command = [sys.executable, "-c", f"import sys; {script}; print(*sys.modules)", *arguments]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def test_a_worker_imports_none_of_the_drivers_modules():
    drivers = {"dataprep.conversion.runner", "readers.datasets.dataset", "readers.files", "numpy"}
    assert not drivers & modules_after("import dataprep.conversion.tasks.files")


@pytest.mark.parametrize(("name", "text"), [("a.jsonl", '{"a": "x"}\n'), ("a.csv", "a,b\nx,1\n")])
def test_the_survey_of_a_text_table_does_not_import_pandas(tmp_path, name, text):
    (path := tmp_path / name).write_text(text)
    modules = modules_after("import readers; readers.open_reader(sys.argv[1]).tasks()", path)
    assert "pyarrow" in modules and "pandas" not in modules


def test_a_worker_collects_garbage_and_closes_the_hooks_files(tmp_path):
    (source := tmp_path / "a.csv").write_text("a,b\nx,1\n")
    (hook := tmp_path / "hook.py").write_text(
        f"import gc\nlog = open({str(tmp_path / 'log')!r}, 'w')\n"
        "def prepare_data(row):\n    log.write(str(gc.isenabled()))\n    return row\n"
    )
    dataprep.convert(source, tmp_path / "out", hook=hook, workers=1)
    assert (tmp_path / "log").read_text() == "True"
