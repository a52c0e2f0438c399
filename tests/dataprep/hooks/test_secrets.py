"""No secret reaches what a conversion stores or shows, and a changed one is still noticed."""

import shutil
from pathlib import Path

import pytest

import dataprep
from dataprep.history.ledger import Ledger
from readers import DataprepError, Reader, open_reader
from tests import commands
from tests.archives import write_tar
from tests.stored import manifest_of, records_of, tree

RELEASED = Path(__file__).parents[2] / "fixtures" / "secrets-v2"
PARAMS = "by=2;headers={'Authorization': 'Bearer SEKRET1'};dsn=u:SEKRET2@db;login=('a', 'SEKRET3')"
HOOK = """
    def prepare_data(file, name, by, headers, dsn, login):
        token = os.environ["A_TOKEN"]
        if name == "refused":
            raise OSError(f"{dsn} {headers} {login} {token} https://h/x?sig=" + "SEKRET4")
        if name == "a" and flag("stop"):
            raise KeyboardInterrupt
        return name.encode()
"""


@pytest.fixture
def job(tmp_path, hook_file, monkeypatch):
    monkeypatch.setenv("A_TOKEN", "SEKRET5")
    names = ["a", "b", "refused", "c", "d"]
    return {
        "source": write_tar(tmp_path / "in.tar", [(name, b"") for name in names]),
        "hook": hook_file(HOOK),
        "hook_params": PARAMS,
        "reader_options": {"members": "*[a-dSEKRET6]"},
        "on_error": "skip",
    }


def leaks(folder):
    return [name for name, data in tree(folder).items() if b"SEKRET" in data]


def test_no_file_and_no_command_shows_a_secret(job, tmp_path, out):
    dataprep.convert(output=out, **job)
    commands.succeed("report", out, "-o", out / "report.html", "--workers", 1)
    shown = commands.run("inspect", out).stdout + str(commands.succeed("trace", out, 0))
    assert not leaks(out) and "SEKRET" not in shown and "by=2; headers=(hidden)" in shown
    (entry,) = open_reader(out).rejected()
    assert 'File "hook.py", line 7, in prepare_data\nOSError: <dsn> ' in entry["error"]
    dataprep.convert(output=tmp_path / "other", **job)
    origins = [manifest_of(one)["conversions"][0]["origin"] for one in (out, tmp_path / "other")]
    assert len({origin["hook"]["parameters"]["dsn"] for origin in origins}) == 2


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"hook_params": PARAMS.replace("T3", "T0")}, "the hook's parameters changed"),
        ({"reader_options": {"members": "*"}}, "the reader or its options changed"),
    ],
)
def test_a_resume_and_an_update_notice_a_changed_secret(job, tmp_path, out, change, reason):
    (tmp_path / "stop").touch()
    with pytest.raises(KeyboardInterrupt):
        dataprep.convert(output=out, **job)
    assert not leaks(out)
    (tmp_path / "stop").unlink()
    with pytest.raises(DataprepError, match=reason):
        dataprep.convert(output=out, **job | change)
    assert dataprep.convert(output=out, **job).resumed == 3
    assert records_of(out) == [b"a", b"b", b"c", b"d"]
    assert dataprep.convert(output=out, update=True, **job).reasons == []
    assert dataprep.convert(output=out, update=True, **job | change).reasons == [reason]


class Database(Reader):
    """A plugin that names its one shard by its address."""

    def __init__(self, address):
        self.address = address

    def create_shards(self):
        return {self.address: (0, 2)}

    def read_records(self, task):
        return [b"%d" % number for number in range(task.start, task.end)]


@pytest.mark.parametrize(
    "address", ["db://u:SEKRET/x@h/t?k=SEKRET", "u:SEKRET@tcp(db)/n", "host=h pw=SEKRET"]
)
def test_a_plugins_address_is_stored_without_its_credentials(out, address):
    dataprep.convert(Database(address), out, hook=lambda n: {"x": 1 // int(n)}, on_error="skip")
    ledger = Ledger.read(str(out), manifest_of(out)["conversions"][0])
    assert not leaks(out) and "SEKRET" not in str(ledger.units)
    assert [entry["name"][-9:] for entry in open_reader(out).rejected()] == [" record 0"]


@pytest.fixture
def released(tmp_path, out):
    """Copy to `out` a dataset whose release stored secrets, and give the job that made it."""
    shutil.copytree(RELEASED / "dataset", out)
    assert leaks(out) == ["manifest.json", "rejected.jsonl"]
    hook = shutil.copy(RELEASED / "hook.txt", tmp_path / "hook.py")
    return hook, "scale=2;authToken=SEKRET-1;login=('bob','SEKRET-2')", {"members": "[12SEKRET]"}


def test_a_released_datasets_secrets_are_neither_shown_nor_copied(released, tmp_path, out):
    hook, params, _ = released
    commands.succeed("report", out, "-o", tmp_path / "report.html", "--workers", 1)
    assert "SEKRET" not in commands.run("inspect", out).stdout
    assert "SEKRET" not in (tmp_path / "report.html").read_text()
    more = write_tar(tmp_path / "more.tar", [("3", b"3"), ("4", b"bad")])
    dataprep.convert(more, out, hook=hook, hook_params=params, append=True, on_error="skip")
    assert [one["name"] for one in open_reader(out).rejected()] == ["2", "4"]
    assert leaks(out) == ["_versions/files/rejected.jsonl.00000000"]  # The same file, moved aside.
    assert "SEKRET" not in str(list(open_reader(f"{out}@1").rejected()))
