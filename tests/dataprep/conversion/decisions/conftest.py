import pytest

from tests.inline import inline  # noqa: F401
from tests.stored import examples_of


@pytest.fixture
def folder(tmp_path):
    """Write files from a dict of names and texts, and return their folder."""

    def write(files, name="src"):
        for path, text in files.items():
            (tmp_path / name / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / path).write_text(text)
        return tmp_path / name

    return write


@pytest.fixture
def values(out):
    """Return one feature's sorted values in the output."""

    def read(feature, dataset=out, split=None):
        found = [example[feature][0] for example in examples_of(dataset, split)]
        return sorted(value.decode() if isinstance(value, bytes) else value for value in found)

    return read
