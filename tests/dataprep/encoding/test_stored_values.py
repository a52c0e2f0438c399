"""Records and schemas that the first release stored must always mean the same."""

import datetime
import decimal
import json
from pathlib import Path

import pyarrow as pa

from dataprep.encoding.columns import encode_batch
from readers.examples import decode_batch
from readers.schema import schema_from_json, schema_to_json

FIXTURE = Path(__file__).parents[2] / "fixtures" / "values-v1.json"
TABLE = pa.table(
    {
        "exact": [0.1, None],
        "price": [decimal.Decimal("12.50"), None],
        "when": [datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), None],
        "pair": pa.array([[1, None], None], pa.list_(pa.int8(), 2)),
        "lists": [[[1, None], None, []], []],
        "point": [{"x": 1}, {"x": None}],
        "map": pa.array([[("k", "v")], None], pa.map_(pa.string(), pa.string())),
    }
)


def test_stored_values_read_and_are_written_as_in_the_first_release():
    stored = json.loads(FIXTURE.read_text())
    records = [bytes.fromhex(record) for record in stored["records"]]
    assert pa.table(decode_batch(records, schema_from_json(stored["schema"]))) == TABLE
    encoded = encode_batch(TABLE, exact=["exact"])
    assert encoded.records.to_pylist() == records
    assert schema_to_json(encoded.schema) == stored["schema"]
