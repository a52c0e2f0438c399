import gzip
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from readers.tables.text import blocks
from tests.readers.tables.rows import refusal, rows


@given(
    st.lists(st.text('x ,"\té\u2028\0', max_size=9), min_size=1, max_size=20),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([bytes, gzip.compress]),
    st.integers(1, 40),
)
def test_any_cut_gives_every_line(tmp_path_factory, lines, end, compress, block):
    path = tmp_path_factory.mktemp("lines") / "corpus.txt"
    path.write_bytes(compress("".join(line + end for line in lines).encode("utf-8-sig")))
    with mock.patch.object(blocks, "BLOCK_BYTES", block):
        assert rows(path, 3, reader="lines") == [{"text": line} for line in lines]


@pytest.mark.parametrize(
    "text",
    [
        "The first line\nThe second line\nThe third line\n",
        "Well, it rained.\nThen, it stopped.\nSo, we left.\n",
        "It rained, and rained, all day.\nThen it stopped.\nSo, we left.\nThe end",
        '"Go on, he said.\n\n12\n',
    ],
)
def test_plain_text_is_read_as_lines(write, text):
    assert rows(write(text, "a.txt")) == [{"text": line} for line in text.splitlines()]


@pytest.mark.parametrize("mark", "\t,;|")
def test_a_txt_is_a_table_only_if_it_clearly_is_one(write, mark):
    assert rows(write(f"name{mark}age\nTom{mark}3\n", "a.txt")) == [{"name": "Tom", "age": 3}]
    words = write(f"hello{mark}salut\nyes{mark}oui\n", "b.txt")
    assert all(name in refusal(words) for name in ("--reader lines", "--reader csv"))
    assert rows(words, header=True) == [{"hello": "yes", "salut": "oui"}]


def test_texts_in_class_folders_are_ambiguous(write, tmp_path):
    write("Good.\n", "pos/1.txt")
    write("Bad.\n", "neg/1.txt")
    assert "--reader folder" in refusal(f"{tmp_path}/*/*.txt")


def test_other_encodings_need_the_option(write):
    path = write("fine\ncafé\n".encode("cp1252"), "a.txt")
    assert "line 2" in refusal(path)
    assert rows(path, encoding="cp1252")[1] == {"text": "café"}
