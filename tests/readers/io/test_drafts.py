import itertools
import os
import sys
from pathlib import Path

import pytest

from readers.io import drafts, owned
from readers.io.drafts import Draft

OLD = {"a": "old", "gone/b": "old", "DONE": ""}
NEW = {"a": "new", "sub/c": "new", "DONE": ""}


def publish(target, contents):
    with Draft.for_folder(str(target)) as draft:
        files = {name: draft.new_path() for name in contents}
        for name, path in files.items():
            Path(path).write_text(contents[name])
        old = owned.read_record(str(target), ".record") or ()
        draft.publish_folder(files, str(target), marker="DONE", record=".record", replaces=old)
        draft.remove_abandoned()


def shown(folder):
    names = (name for name in owned.list_entries(str(folder)) if name[0] != "." and name[-1] != "/")
    return {name: (folder / name).read_text() for name in names}


def publish_and_stop(target, step, stop):
    """Publish in a child that calls `stop` at its `step`th change. Tell whether it got that far."""
    if (child := os.fork()) == 0:
        try:
            changes = itertools.count()
            watched = ("os.link", "os.remove", "os.rename", "os.rmdir", "ctypes.dlsym")
            sys.addaudithook(lambda event, _: event in watched and next(changes) == step and stop())
            publish(target, NEW)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] != 0


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.timeout(120)
@pytest.mark.parametrize("stop", [lambda: os._exit(9), interrupt], ids=["kill", "ctrl-c"])
@pytest.mark.parametrize("how", ["exchange", "no exchange", "mount point"])
def test_a_stop_at_every_step_leaves_a_whole_copy(tmp_path, monkeypatch, how, stop):
    if how == "exchange" and sys.platform != "linux":
        pytest.skip("only Linux exchanges folders")
    if how == "no exchange":
        monkeypatch.setattr(drafts, "_swap", lambda *_: False)
    if how == "mount point":
        monkeypatch.setattr(os.path, "ismount", lambda _: True)
    for step in itertools.count():
        (target := tmp_path / str(step) / "out").mkdir(parents=True)
        publish(target, OLD)
        if not publish_and_stop(target, step, stop):
            break
        if shown(target) not in (OLD, NEW):
            assert how != "exchange" and "DONE" not in shown(target)
            (draft,) = target.parent.rglob(".out.draft-*")
            kept = [file.read_text() for file in draft.rglob("*") if file.is_file()]
            assert kept.count("new") == 2
        publish(target, NEW)
        assert shown(target) == NEW and not (target / "gone/b").exists()
    assert step > 4 and shown(target) == NEW and os.listdir(target.parent) == ["out"]


def test_the_working_directory_stays_the_same_folder(tmp_path, monkeypatch):
    publish(tmp_path / "out", OLD)
    monkeypatch.chdir(tmp_path / "out")
    publish(tmp_path / "out", NEW)
    assert Path("a").read_text() == "new"
