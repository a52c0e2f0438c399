import re

from dataprep.display import show_progress
from dataprep.progress import Progress
from tests import commands
from tests.archives import write_tar


def test_the_last_line_is_shown_however_soon_it_comes(capsys):
    with show_progress() as progress:
        for done in range(4):
            progress(Progress("Reading", done, 3))
    first, last = capsys.readouterr().err.splitlines()
    assert first == "Reading: 0 of 3 records"
    assert last.startswith("Reading: 3 of 3 records") and "left" not in last


def test_a_conversion_of_one_file_ends_done_and_counts_in_the_singular(tmp_path):
    tar = write_tar(tmp_path / "a.tar", [("a.png", b"x")])
    done = commands.run("convert", tar, tmp_path / "out", "--workers", 1)
    assert re.match(r"\w+: 1 of 1 \w+", done.stderr.splitlines()[-1]), done.stderr
    assert not re.search(r"\b1 \w+s\b", done.stderr + done.stdout)
