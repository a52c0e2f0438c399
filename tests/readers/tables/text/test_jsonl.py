import gzip
import json
from datetime import date
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from readers import open_reader
from readers.tables.text import blocks
from tests.readers.tables.rows import refusal, rows


def nullable(values):
    return st.none() | values


INTEGERS = nullable(st.integers(-(2**63), 2**63 - 1))
TEXTS = nullable(st.text(max_size=5) | st.sampled_from(["2024-01-02", "2024-01-02T03:04:05Z"]))
ROWS = st.fixed_dictionaries(
    {
        "i": INTEGERS,
        "f": nullable(st.floats(allow_nan=False) | st.integers(-(2**53), 2**53)),
        "s": TEXTS,
        "l": nullable(st.lists(nullable(st.lists(INTEGERS, max_size=2)), max_size=3)),
        "o": nullable(st.lists(nullable(st.fixed_dictionaries({"t": TEXTS})), max_size=2)),
    }
)


@given(st.lists(ROWS, min_size=1, max_size=12), st.integers(1, 400), st.integers(1, 5))
def test_any_cut_gives_what_python_wrote(tmp_path_factory, written, block, step):
    path = tmp_path_factory.mktemp("jsonl") / "table.jsonl"
    path.write_text("\n".join(map(json.dumps, written)))
    with mock.patch.object(blocks, "BLOCK_BYTES", block):
        assert rows(path, step) == written


def test_keys_may_come_late_and_in_other_files(write, small_blocks, tmp_path):
    write('\ufeff{"a": 1}\r\n\r\n' + '{"a": 2}\r\n' * 20 + ' {"o": {"x": 1}}\n', "t/0.jsonl")
    write(gzip.compress(b'{"a": 0.5, "o": {"y": "z"}}'), "t/1.jsonl.gz")
    read = rows(tmp_path / "t")
    assert read[0] == {"a": 1.0, "o": None}
    assert read[-2:] == [
        {"a": None, "o": {"x": 1, "y": None}},
        {"a": 0.5, "o": {"x": None, "y": "z"}},
    ]
    assert open_reader(tmp_path / "t").skipped == {"empty rows": 1}


@pytest.mark.parametrize("gap", [0, 40])
@pytest.mark.parametrize(
    ("first", "last", "words"),
    [
        ('{"a": 1}', '{"a": "x"}', ["'a' changes its type", "types=a:string"]),
        ('{"a": {"b": 1}}', '{"a": {"b": [1]}}', ["'a' changes its type"]),
        ('{"a": 1}', '{"a": 9223372036854775808}', ["'a'", "rounded"]),
        ('{"a": [{"b": 0.5}]}', '{"a": [{"b": 9007199254740993}]}', ["'a.b'", "rounded"]),
        ('{"a": 1}', '{"a": 1, "a": 2}', ["twice"]),
        ('{"a": 1}', '{"a": 1', ["one whole object"]),
        ('{"a": 1}', '{"a": 1}{"a": 2}', ["one whole object"]),
        ('{"a": 1}', '{"a":\n1}', ["one whole object"]),
        ('{"a": 1}', "null", ["isn't an object"]),
        ('{"a": 1}', '[{"a": 1}]', ["jq -c"]),
        ('{"a": 1}', '{"a": 1e999}', ["Mend the line"]),
        ('{"a": "x"}', '{"a": "\\ud800"}', ["Mend the line"]),
        pytest.param('{"a": 1}', '{"b":' + "[" * 10**5 + "]" * 10**5 + "}", ["nest"], id="deep"),
    ],
)
def test_refusals_name_the_line(write, small_blocks, first, last, words, gap):
    message = refusal(write(f"{first}\n" * (gap + 1) + last + "\n", "t.jsonl"))
    assert all(word in message for word in [f"line {gap + 2}:", *words]), message


def test_a_troublesome_key_can_be_left_out_or_kept_as_text(write):
    lines = ['{"n":1,"a":1.10}', '{"n":2,"a":"é"}', '{"n":3,"a":{"k":[18446744073709551616]}}']
    path = write("\n".join(lines), "t.jsonl")
    assert rows(path, columns="n") == [{"n": 1}, {"n": 2}, {"n": 3}]
    texts = [row["a"] for row in rows(path, types="a:string")]
    assert texts == ["1.10", "é", '{"k":[18446744073709551616]}']


def test_stated_types(write):
    path = write('{"d": "2024-01-02", "n": 18446744073709551615}\n{"n": "7"}\n', "t.jsonl")
    assert rows(path, types="d:date,n:uint64") == [
        {"d": date(2024, 1, 2), "n": 2**64 - 1},
        {"d": None, "n": 7},
    ]
    assert "line 1 holds '18446744073709551615'" in refusal(path, types="n:int")
    assert "no column 'm'" in refusal(path, types="n:string,m:int")


def test_pythons_nan_and_infinity(write):
    written = [{"a": float("nan"), "b": [float("-inf")], "s": "NaN"}, {"a": 1.0, "b": [], "s": ""}]
    assert repr(rows(write("\n".join(map(json.dumps, written)), "t.jsonl"))) == repr(written)
