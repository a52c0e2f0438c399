import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataprep
from readers import CorruptDataError, RandomAccess
from readers.loading.access import open_records
from readers.loading.stream import batches_of, rows_of

COUNT = 60


def row(number, caption=8):
    """Most images don't compress. A few do, and a few are tiny."""
    numbers = random.Random(number)
    image = numbers.randbytes(3 if number % 11 == 0 else numbers.randint(90_000, 140_000))
    return {
        "id": number << number % 57,
        "image": bytes([number]) * 200_000 if number in (30, 31) else image,
        "label": -number if number % 7 else None,
        "caption": "é" * (caption if number == 40 else 8),
    }


def convert(folder, caption=8):
    rows = [row(number, caption) for number in range(COUNT)]
    pq.write_table(pa.Table.from_pylist(rows), table := folder / "rows.parquet")
    dataprep.convert(table, folder / "out", records_per_file=25, workers=1, sync=False)
    return folder / "out", rows


@pytest.mark.parametrize("caption", [8, 5000])
def test_held_records_and_batches_are_those_that_were_written(tmp_path, caption):
    out, written = convert(tmp_path, caption)
    # Windows that cut blocks, repeat a record, and hold nothing.
    parts = np.r_[0:20, 3], np.arange(0), np.arange(20, 47), np.arange(47, COUNT)
    wanted = [np.random.default_rng(0).permutation(part) for part in parts]
    order = np.concatenate(wanted).tolist()

    def windows(decode):
        return open_records("test", out, decode, {}).windows(wanted)

    assert list(rows_of(windows(True))) == [written[n] for n in order]
    batches = [batch for batch, _ in batches_of(windows(True), 8)]
    for name in ("id", "image", "caption"):
        assert [v for batch in batches for v in batch[name]] == [written[n][name] for n in order]
    stored = list(map(RandomAccess(out).__getitem__, order))
    assert list(rows_of(windows(False))) == stored
    assert [record for batch, _ in batches_of(windows(False), 8) for record in batch] == stored


def test_damage_anywhere_in_a_block_is_found(tmp_path):
    out, _ = convert(tmp_path)
    path = out / "data" / "data-00000.recordio"
    stored = path.read_bytes()
    caption = stored.index("é".encode() * 8, 100_000)
    # The header, a length, an id, the middle of an image, a caption, and the last byte.
    for at in (5, 21, 38, 50_000, caption, len(stored) - 1):
        path.write_bytes(stored[:at] + bytes([stored[at] ^ 1]) + stored[at + 1 :])
        for decode in (False, True):
            with pytest.raises(CorruptDataError, match="data-00000"):
                list(RandomAccess(out, decode=decode))
    path.write_bytes(stored)
    assert len(list(RandomAccess(out))) == COUNT
