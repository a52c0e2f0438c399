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
        ('{"a": 1}', '[{"a": 1}]', ["isn't an object", "--on-error skip"]),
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


def test_a_key_that_is_always_an_empty_object_is_text(write):
    path = write(
        '{"a":{},"b":{"c":{},"d":1},"e":[{},null]}\n{"a":null,"e":[]}\n{"a":{}}', "t.jsonl"
    )
    assert rows(path, 2) == [
        {"a": "{}", "b": {"c": "{}", "d": 1}, "e": ["{}", None]},
        {"a": None, "b": None, "e": []},
        {"a": "{}", "b": None, "e": None},
    ]


@given(st.lists(ROWS, min_size=1, max_size=6), st.sampled_from([None, 0, 2]), st.booleans())
def test_an_array_is_a_table(tmp_path_factory, written, indent, is_wrapped):
    path = tmp_path_factory.mktemp("json") / "table.json"
    document = {"version": 1, "data": written} if is_wrapped else written
    path.write_text(json.dumps(document, indent=indent), newline="\r\n")
    with mock.patch.object(blocks, "BLOCK_BYTES", 100):
        assert rows(path, 2) == written
    assert open_reader(path).skipped == (
        {"keys outside the array of rows": 1} if is_wrapped else {}
    )


def test_arrays_may_be_many_and_compressed(write, tmp_path):
    write('\ufeff[{"a": 1}]', "t/0.json")
    write("[]", "t/1.json")
    write(gzip.compress(b'[\n{"a": 2}\n]\n'), "t/2.json.gz")
    assert rows(tmp_path / "t") == [{"a": 1}, {"a": 2}]


def test_a_document_with_no_one_array_of_rows_names_the_choices(write):
    path = write('{"train": [{"a": 1}], "test": [{"a": 2}]}', "t.json")
    assert all(word in refusal(path) for word in ("field=train", "field=test", "field=."))
    assert rows(path, field="test") == [{"a": 2}]
    assert rows(path, field=".") == [{"train": [{"a": 1}], "test": [{"a": 2}]}]
    assert len({open_reader(path, field=key).fingerprint() for key in ("train", "test")}) == 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[{"a": 1},\n{"a": 2}', "line 2: this isn't JSON"),
        ('[{"a": 1},]', "isn't JSON"),
        ('[{"a": 1}]\n[{"a": 2}]', "line 2: this isn't JSON: Extra data"),
        ('[{"a": 1}, 2]', "counts as a line), line 2: this isn't an object"),
        ('[{"a": "' + "x" * 2**20 + '"}]', "over 1 MiB"),
        ('[{"a":' + "[" * 10**5 + "]" * 10**5 + "}]", "nest"),
    ],
    ids=range(6),
)
def test_bad_documents_are_refused(write, monkeypatch, text, words):
    monkeypatch.setattr("readers.tables.text.json_documents.MAX_DOCUMENT_BYTES", 1 << 20)
    assert words in refusal(write(text, "t.json"))
