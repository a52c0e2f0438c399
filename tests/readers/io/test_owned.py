import os

import pytest

from readers.errors import DataprepError, OutputExistsError
from readers.io import owned


@pytest.fixture
def home(tmp_path):
    """Make a user's folder beside `ours`, which has a link to it."""
    for name in ("home", "ours"):
        (tmp_path / name).mkdir()
    (tmp_path / "home/thesis").write_text("mine")
    (tmp_path / "ours/link").symlink_to(tmp_path / "home")
    yield tmp_path / "home"
    assert (tmp_path / "home/thesis").read_text() == "mine"


@pytest.mark.parametrize("name", ["link/thesis", "../home/thesis", "a/../../home/thesis", "/x"])
def test_a_listed_name_that_leaves_the_folder_stops_the_whole_removal(home, name):
    (ours := home.with_name("ours") / "file").touch()
    with pytest.raises(OutputExistsError):
        owned.remove_files(str(ours.parent), ["file", name])
    with pytest.raises(OutputExistsError):
        owned.place_file(str(ours), str(ours.parent), name)
    assert ours.exists()


def test_a_tree_goes_only_with_its_marker_and_never_through_a_link(home):
    ours = home.with_name("ours")
    for stranger in (home, ours / "link"):
        owned.remove_tree(str(stranger))
        with pytest.raises(OutputExistsError, match="not dataprep's"):
            owned.make_work_folder(str(stranger))
    (ours / owned.MARKER).touch()
    (ours / "empty/inner").mkdir(parents=True)
    owned.remove_tree(str(ours / "link"), proof=str(ours / owned.MARKER))
    owned.remove_tree(str(ours))
    assert os.listdir(home.parent) == ["home"]


def test_a_record_keeps_its_format_and_a_newer_one_is_refused(tmp_path):
    (tmp_path / ".record").write_text('{"version": 1, "files": ["a/b"]}')
    assert owned.read_record(str(tmp_path), ".record") == ["a/b"]
    (tmp_path / ".record").write_text('{"version": 2}')
    with pytest.raises(DataprepError, match="Upgrade"):
        owned.read_record(str(tmp_path), ".record")
