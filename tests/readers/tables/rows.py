"""Reads a whole table, for tests."""

import pyarrow as pa
import pytest

from readers import DataprepError, open_reader


def rows(source, step=None, **options):
    reader = open_reader(source, **options)
    return [row for task in reader.tasks(step) for row in reader.read_records(task)]


def table(source, **options):
    reader = open_reader(source, **options)
    batches = [batch for task in reader.tasks() for batch in reader.read_batches(task)]
    return pa.Table.from_batches(batches, reader.metadata.arrow_schema)


def refusal(source, **options):
    with pytest.raises(DataprepError) as caught:
        rows(source, **options)
    return str(caught.value)
