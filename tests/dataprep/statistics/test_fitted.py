import json
import math
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from dataprep.statistics import fitted
from dataprep.statistics.fitted import FittedStats, fit_stats
from readers import DataprepError, open_reader
from tests.dataprep.statistics.test_compare import InMemory

FIXTURES = Path(__file__).parents[2] / "fixtures"
COLUMNS = {
    "word": ["b", "c", "a", "c", None],
    "raw": [b"\xff", b"x", b"\xff", None, None],
    "ids": [[7, 8], [], [8, None], None, [9]],
    "flag": [True, True, False, None, None],
    "x": [1.0, 2.0, 3.0, 6.0, math.nan],
}


@pytest.mark.parametrize("source", ["scan", "json", "pickle", "fitted-stats-1", "fitted-stats-2"])
def test_the_figures_are_the_same_however_they_were_kept(source):
    stats = fit_stats(InMemory(COLUMNS))
    if source == "pickle":
        stats = pickle.loads(pickle.dumps(stats))
    elif source != "scan":
        stored = FIXTURES / f"{source}.json"
        text = json.dumps(stats.to_json()) if source == "json" else stored.read_text()
        stats = FittedStats.from_json(json.loads(text))
    assert (stats.records, list(stats)) == (5, list(COLUMNS))
    vocabularies = [stats[name].vocabulary for name in ("word", "raw", "ids", "flag")]
    assert vocabularies == [["c", "a", "b"], [b"\xff", "x"], [8, 7, 9], [1, 0]]
    assert stats["word"].most_common(2) == ["c", "a"]
    assert stats["word"].most_common(min_count=2) == ["c"]
    x = stats["x"]
    assert (x.count, x.min, x.max, x.mean, x.variance) == (4, 1, 6, 3, 3.5)
    assert (x.quantiles(1), x.quantiles(2), x.quantiles(4)) == ([], [2], [1, 2, 3])
    assert x.quantiles(100) == [1, 2, 3, 6]


def test_what_a_feature_lacks_is_explained():
    stats = fit_stats(InMemory(COLUMNS))
    assert "wrod" not in stats
    with pytest.raises(DataprepError, match=r"^The training data has no feature 'wrod'.*word"):
        stats["wrod"]
    with pytest.raises(DataprepError, match="use its vocabulary"):
        stats["word"].quantiles(4)
    with pytest.raises(DataprepError, match="use quantiles"):
        stats["x"].most_common()
    with pytest.raises(DataprepError, match="newer dataprep"):
        FittedStats.from_json(stats.to_json() | {"version": fitted.VERSION + 1})
    with pytest.raises(DataprepError, match=r"stats\.json is damaged"):
        FittedStats.from_json({"version": 1}, "stats.json")


def test_a_vocabulary_that_is_cut_short_warns_only_when_that_shows(monkeypatch, caplog):
    monkeypatch.setattr(fitted, "MANY_VALUES", 100)
    stats = fit_stats(InMemory({"id": pa.array(np.append(np.arange(500), [3] * 50 + [4] * 60))}))
    assert stats["id"].most_common(2) == stats["id"].most_common(min_count=9) == [4, 3]
    assert not caplog.text
    assert len(stats["id"].vocabulary) == 100
    assert "lacks rare ones" in caplog.text


def test_vocabularies_grow_at_their_ends_and_figures_stay(tmp_path):
    stats = None
    for night, words in enumerate(["aab", "ccddde", "ffb"]):
        rows = "".join(f"{word},{night + 0.5}\n" for word in words)
        (tmp_path / f"{night}.csv").write_text(f"word,x\n{rows}")
        today = fit_stats(open_reader(tmp_path / f"{night}.csv"))
        stats = today.after(stats) if stats else today
        found = stats["word"].vocabulary, stats["word"].most_common(1)
        stats = FittedStats.from_json(json.loads(json.dumps(stats.to_json())))
        assert (stats["word"].vocabulary, stats["word"].most_common(1)) == found
    assert found == (list("abdcef"), list("adf"))
    assert stats["x"].mean == 0.5
