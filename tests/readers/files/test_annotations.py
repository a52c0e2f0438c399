import pytest

from readers import DataprepError, open_reader


@pytest.fixture
def open_with(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images" / "a.jpg").write_bytes(b"A")
    (tmp_path / "notes.csv").write_bytes("file,place\na.jpg,Orléans\n".encode("cp1252"))
    return lambda options: open_reader(
        tmp_path / "images", annotations=tmp_path / "notes.csv", annotation_options=options
    )


def test_annotation_options_go_to_the_table_reader(open_with):
    reader = open_with("encoding='cp1252'")
    [task] = reader.tasks()
    assert list(reader.read_records(task)) == [
        {"data": b"A", "filename": "a.jpg", "place": "Orléans"}
    ]


def test_an_unknown_annotation_option_lists_the_known_ones(open_with):
    with pytest.raises(DataprepError, match=r"The csv reader.*'encodng'.*options are: .*encoding"):
        open_with("encodng='cp1252'").tasks()
