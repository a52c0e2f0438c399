"""Joining cells, beside joining their bytes in plain Python."""

import numpy as np
import pytest

from dataprep.encoding import wire


@pytest.mark.parametrize("seed", range(40))
def test_the_unused_ends_of_cells_never_show(seed, monkeypatch):
    monkeypatch.setattr(wire, "_TILE_BYTES", 1)
    monkeypatch.setattr(wire, "_MIN_TILE_ROWS", 7)
    random, rows = np.random.default_rng(seed), seed % 20
    segments = [
        wire.Cells(
            np.frombuffer(random.bytes(rows * width), f"V{width}"),
            random.integers(width + 1, size=rows),
        )
        for width in random.choice([1, 8, 16, 32], 1 + seed)
    ]
    assert wire._join_cells(segments).to_pylist() == [
        b"".join(items[row].tobytes()[: sizes[row]] for items, sizes in segments)
        for row in range(rows)
    ]
