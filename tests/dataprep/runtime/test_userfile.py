"""Loading users' files, and packing them for other machines."""

import importlib
import json
import os
import py_compile
import shutil
import sys

import pytest

from dataprep.runtime.userfile import Bundle, load_user_file
from readers.errors import DataprepError

MAIN = "import helper\nfrom kit.inner import NAME\n\nSEEN = helper.NAME, NAME\n"


def project(folder, **files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / next(iter(files))


def named(folder, name):
    siblings = dict.fromkeys(("helper.py", "kit/inner.py"), f"NAME = {name!r}")
    return project(folder, **{"main.py": MAIN, **siblings})


def test_each_file_gets_its_own_siblings_as_they_are_now(tmp_path):
    for folder, name in ("a1", "b2", "a3", "a4"):
        assert (name, name) == load_user_file(named(tmp_path / folder, name)).SEEN
    with pytest.raises(DataprepError, match="No module named 'helper'"):
        load_user_file(project(tmp_path / "c", **{"main.py": MAIN}))


@pytest.mark.parametrize("module", ["sibling", "package.inner"])
def test_stale_bytecode_never_hides_an_edit(tmp_path, module):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").touch()
    (source := tmp_path / f"{module.replace('.', '/')}.py").write_text("VALUE = 1")
    os.utime(source, (1000, 1000))
    py_compile.compile(source)
    source.write_text("VALUE = 2")
    os.utime(source, (1000, 1000))
    (tmp_path / "hook.py").write_text(f"from {module} import VALUE")
    assert load_user_file(tmp_path / "hook.py").VALUE == 2


def test_a_module_of_the_caller_neither_hides_a_sibling_nor_is_lost(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(named(tmp_path / "caller", "caller").parent)
    own = importlib.import_module("helper")
    try:
        assert load_user_file(named(tmp_path / "a", "a")).SEEN == ("a", "a")
        assert load_user_file(tmp_path / "caller" / "main.py").helper is own
    finally:
        load_user_file(project(tmp_path, **{"empty.py": ""}))
        assert sys.modules.pop("helper") is own


KEPT_BACK = {
    "service-account.json": "{}",
    "gcp.json": json.dumps({"private_key": "-----BEGIN PRIVATE KEY-----\nabc"}),
    "odps.ini": "project_name=p\naccess_id=abc\naccess_key = Zm9vYmFy\n",
    "settings.yaml": "db:\n  password: correct-horse\n",
    "database.txt": "postgres://app:correct-horse@db/shop",
    "conf/token": "abc",
    "prod.env": "",
    "kaggle.json": "{}",
    ".settings": "",
}
SENT = {
    "labels.txt": "password\nsecret\ntoken\n",
    "vocab.json": json.dumps({"password": 1234567, "token": 7, "secret": 0.123456}),
    "tokenizer.json": json.dumps({"unk_token": "<|endoftext|>", "token": "<|padding|>"}),
    "tokens.txt": "a\n",
    "secretary.csv": "a\n",
}


def test_credentials_stay_behind_and_all_that_travels_is_listed(tmp_path, caplog):
    source = f"FILES = {[*KEPT_BACK, *SENT]}"
    bundle = Bundle.of(project(tmp_path, **{"main.py": source}, **KEPT_BACK, **SENT))
    assert set(bundle.files) == {"main.py", *SENT}
    assert set(bundle.left_out) == set(KEPT_BACK)
    with caplog.at_level("INFO", "dataprep"):
        bundle.announce("the executors")
    listed, *warnings = caplog.messages
    assert listed == f"Sending to the executors: {', '.join(sorted(bundle.files))}."
    assert [warning.split()[0] for warning in warnings] == sorted(KEPT_BACK)


def test_files_that_are_too_large_or_elsewhere_are_listed_as_left_out(tmp_path):
    (tmp_path / "above.txt").touch()
    main = project(tmp_path / "code", **{"main.py": "NAMES = '../above.txt', 'big.bin', 'none'"})
    with open(tmp_path / "code" / "big.bin", "wb") as file:
        file.truncate(65 << 20)
    assert Bundle.of(main).left_out == {
        "../above.txt": "is not named by a path inside the code's folder",
        "big.bin": "is larger than 64 MiB",
    }


def test_a_copy_stands_in_for_a_file_that_is_edited_or_out_of_reach(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main = named(tmp_path / "a", "first")
    bundle = Bundle.of(main)
    assert bundle.locate() == main
    for change in (lambda: named(main.parent, "edited"), lambda: shutil.rmtree(main.parent)):
        change()
        assert load_user_file(copy := bundle.locate()).SEEN == ("first", "first")
        assert os.getcwd() == str(copy.parent)
