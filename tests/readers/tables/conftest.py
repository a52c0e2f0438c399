import pytest

from readers.tables.text import blocks


@pytest.fixture
def write(tmp_path):
    def write(content, name="table.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def small_blocks(monkeypatch):
    """Make a few lines span many blocks and batches."""
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 24)
