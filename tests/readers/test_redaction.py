"""What is kept of values, URLs and tracebacks."""

import pytest

from readers.redaction import are_same, conceal, shown_source, stored_rejection


def test_only_numbers_and_booleans_are_shown_and_any_change_is_noticed():
    values = {"n": 1, "on": True, "size": (2, 0.5), "key": "SEKRET", "login": {"a": {"SEKRET", 1}}}
    concealed = conceal(values, "5a17")
    assert list(concealed.values())[:3] == [1, True, [2, 0.5]] and "SEKRET" not in str(concealed)
    assert concealed["key"][12:] != conceal(values, "0000")["key"][12:]
    assert are_same(concealed, values)
    for change in ({"n": 2}, {"on": 1}, {"key": "other"}, {"login": {"a": {1}}}, {"new": None}):
        assert not are_same(concealed, values | change)


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("postgresql://u:SEK/R?E@T@db/n?sslkey=SEKRET", "postgresql://db/n"),
        ("https://SEKRET@host/x.tar?sig=SEKRET", "https://host/x.tar"),
        ("odps://p/t?partition=ds=1&where=SEKRET", "odps://p/t?partition=ds=1"),
        ("mssql://host;user=bob;pw={SEK;RET}", "mssql://host;user=...;pw=..."),
        ("host=db pw='SEK RET'", "host=... pw=..."),
        ("u:SEKRET@tcp(db)/n", "...@tcp(db)/n"),
        *((same, same) for same in ("hdfs://nn:8020/a@b/ds=1", "s3://b/a@b.tar", "/a/k=v?")),
    ],
)
def test_a_source_is_shown_without_its_credentials(source, shown):
    assert shown_source(source) == shown


def test_source_text_is_dropped_wherever_a_long_error_was_cut():
    frame = '  File "h.py", line 3, in f\n    login(\n        "SEKRET")\n    ^^^^^\n'
    for padding in range(len(frame)):
        error = (frame * 40 + "OSError: refused" + "!" * padding)[-2000:]
        entry = stored_rejection("db://u:SEKRET@host/t row 1", error)
        assert "KRET" not in str(entry) and entry["name"] == "db://host/t row 1"
        assert 'File "h.py", line 3, in f\nOSError: refused' in entry["error"]
        assert stored_rejection(**entry) == entry
