import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from dataprep.statistics import overlap
from dataprep.statistics.comparison import compare
from jobs.cli import stats as commands
from readers import DataprepError, Metadata
from readers.tables.base import TableReader
from tests.dataprep.statistics.test_stats import converted, foreign
from tests.readers.examples.protos import serialize


class InMemory(TableReader):
    def __init__(self, columns, class_names=None):
        super().__init__()
        self.table, self.class_names = pa.table(columns), class_names

    def source_schema(self):
        return self.table.schema

    @property
    def metadata(self):
        return Metadata.of_table(self.schema, self.class_names)

    def create_shards(self):
        return {"rows": (0, len(self.table))}

    def read_batches(self, task):
        return iter(self.table[task.start : task.end].to_batches(20_000))


def failures(baseline, data, **options):
    found = compare(InMemory(baseline), InMemory(data), **options)
    assert found.ok == (not found.failed)
    return {(check.feature, check.check) for check in found.checks if check.failed}


def halves(table, seed):
    first = np.random.default_rng(seed).random(len(table)) < 0.5
    return table.filter(first), table.filter(~first)


def read_csv(path):
    return pyarrow.csv.read_csv(
        path, convert_options=pyarrow.csv.ConvertOptions(strings_can_be_null=True)
    )


def test_halves_of_the_flights_pass_and_three_faults_fail(shared_data):
    baseline, data = halves(read_csv(shared_data / "real/flights.csv.gz"), 0)
    assert failures(baseline, data) == set()
    faults = {
        "distance": pc.multiply(data["distance"], 1609),
        "carrier": pc.utf8_lower(data["carrier"]),
        "air_time": pa.nulls(len(data), pa.int64()),
    }
    names = [*faults, "dest"]
    assert failures(baseline.select(names), {**faults, "dest": data["dest"]}) == {
        *(("distance", "jensen_shannon"), ("distance", "range"), ("air_time", "schema")),
        *(("carrier", "l_infinity"), ("carrier", "new_values")),
    }


def test_halves_of_a_small_table_pass_despite_their_noise(shared_data):
    penguins = read_csv(shared_data / "real/penguins-raw.csv")
    assert [failures(*halves(penguins, seed)) for seed in range(8)] == [set()] * 8


RANDOM = np.random.default_rng(0)
NORMAL = RANDOM.normal(size=4000)
WORDS = RANDOM.choice(list("abc"), 4000).tolist()


@pytest.mark.parametrize(
    ("before", "now", "checks"),
    [
        (NORMAL, NORMAL[::-1], []),
        (NORMAL, NORMAL + 1, ["jensen_shannon", "range"]),
        (NORMAL, np.append(NORMAL, [-999.0] * 40), ["range"]),
        (NORMAL, np.append(NORMAL, [math.nan] * 40), ["missing"]),
        (NORMAL, [*NORMAL, *[None] * 40], ["missing"]),
        ([*NORMAL, None], [*NORMAL, *[None] * 999], ["presence"]),
        (NORMAL, NORMAL.astype("f4"), ["type"]),
        (NORMAL, NORMAL.astype(str), ["type"]),
        (NORMAL, pa.nulls(4000), ["schema"]),
        (WORDS, WORDS + ["d"] * 40, ["new_values"]),
        (WORDS, WORDS + ["a"] * 900, ["l_infinity"]),
        (WORDS, [[word] for word in WORDS], ["type"]),
        ([0, 2] * 2000, [0, 2] * 2000 + [1] * 40, ["new_values"]),
        ([[1, 2], [1]] * 99, [[1, 2, 1, 2], [1, 1]] * 99, ["length"]),
        ([bytes(200)] * 99, [bytes(900)] * 99, ["size"]),
        ([f"a{i}" for i in range(999)], [f"b{i}" for i in range(999)], []),
        (list("aabbab"), list("AABBAB"), ["l_infinity", "new_values"]),
        (pa.array([1] * 9, pa.timestamp("s")), pa.array([1] * 9, pa.timestamp("ms")), ["type"]),
    ],
)
def test_each_change_fails_its_own_checks(before, now, checks):
    assert failures({"x": before}, {"x": now}) == {("x", check) for check in checks}


def test_the_measures_have_their_textbook_values():
    def measure(before, now, name):
        checks = compare(InMemory({"x": before}), InMemory({"x": now})).checks
        return next(check.value for check in checks if check.check == name)

    assert measure(list("aaab"), list("abbc"), "l_infinity") == 0.5
    assert measure([1.0, 2.0], [3.0, 4.0], "jensen_shannon") == 1
    assert measure([1.0, 2.0], [2.0, 3.0], "jensen_shannon") == 0.5


def test_features_that_come_and_go_and_classes_that_are_renumbered():
    assert failures({"a": WORDS, "b": WORDS}, {"a": WORDS, "c": WORDS}) == {
        *(("b", "schema"), ("c", "schema"))
    }
    labels = {"label": [0, 1] * 9}
    found = compare(InMemory(labels, ["cat", "dog"]), InMemory(labels, ["cat", "fox"]))
    assert [check.check for check in found.checks if check.failed] == ["classes"]


def test_thresholds_hold_as_given_and_mistakes_are_refused():
    old, new = {"x": NORMAL, "y": NORMAL}, {"x": NORMAL + 1, "y": NORMAL * 0.99}
    assert failures(old, new, ignore="x") == set()
    assert failures(old, new, thresholds={"jensen-shannon": "0.5", "x:range": 1}) == set()
    assert failures(old, new, ignore=["x"], thresholds={"jensen_shannon": 0}) == {
        ("y", "jensen_shannon")
    }
    mistakes = [
        ({"ignore": "z"}, "Neither has a feature 'z'"),
        ({"key": "z"}, "no feature 'z' to be the key"),
        ({"thresholds": {"z:range": 0}}, "Neither has a feature 'z'"),
        ({"thresholds": {"drift": 0}}, "no check 'drift'"),
        ({"thresholds": {"range": "5%"}}, "from 0 to 1"),
    ]
    for options, message in mistakes:
        with pytest.raises(DataprepError, match=message):
            failures(old, new, **options)
    with pytest.raises(DataprepError, match="data has no records"):
        failures(old, pa.table(new)[:0])


@pytest.mark.parametrize(
    "spell", [int, str, lambda n: [str(n)[:1], str(n)[1:]], lambda n: n.to_bytes(2, "little")]
)
def test_shared_keys_are_counted_exactly_past_the_memory(spell, monkeypatch):
    monkeypatch.setattr(overlap, "MEMORY_BYTES", 4000)
    old, new = (RANDOM.integers(0, 9000, size).tolist() for size in (5000, 2000))
    sides = [InMemory({"id": [None, *map(spell, keys)]}) for keys in (old, new)]
    found = compare(*sides, key="id")
    both = set(old) & set(new)
    counts = [sum(key in both for key in keys) for keys in (new, old)]
    assert found.shared == overlap.Overlap("id", len(both), *counts)
    assert found.failed == ["id"]
    assert "missing from 1 record of the data" in found.notes[-1]


def test_keys_that_only_join_alike_differ():
    assert failures({"id": [["ab", "c"]]}, {"id": [["a", "bc"]]}, key="id") == set()


def test_records_without_features_are_refused(tmp_path):
    examples = foreign(tmp_path / "a.tfrecord", [serialize(x=[1])])
    with pytest.raises(DataprepError, match="can't be compared"):
        compare(examples, foreign(tmp_path / "b.tfrecord", [b"plain text"]))


def test_the_command_names_the_features_and_exits_with_1(tmp_path):
    rows = {"id": np.arange(4000), "x": NORMAL, "word": WORDS}
    data = converted(tmp_path, rows, split="train=0.8,val=0.2", split_key="id")
    pq.write_table(pa.table(rows | {"x": NORMAL * 9}), tmp_path / "next.parquet")

    def run(*arguments):
        return CliRunner().invoke(commands.compare, [str(one) for one in arguments])

    clean = run(data / "train", data / "val", "--key", "id")
    assert (clean.exit_code, clean.stdout.splitlines()[-1]) == (0, "Passed: 3 features checked.")
    bad = run(data / "train", tmp_path / "next.parquet", "--key", "id")
    assert (bad.exit_code, bad.stdout.splitlines()[-1]) == (1, "Failed for 2 features: x, id.")
    fields = json.loads(run(data, data / "val", "--key", "id", "--json").stdout)
    assert fields["shared"]["records"] == fields["records"] > 0
    assert (fields["ok"], fields["failed"]) == (False, ["id"])
