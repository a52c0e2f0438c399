import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.inline import inline  # noqa: F401


@pytest.fixture
def parquet(tmp_path):
    """Writes a Parquet file from a table or a dict of columns."""

    def write(columns, name="in.parquet", **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), tmp_path / name, **options)
        return tmp_path / name

    return write
