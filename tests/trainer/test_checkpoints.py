import json

import pytest

from readers.errors import CorruptDataError, DataprepError
from trainer.training import checkpoints
from trainer.training.checkpoints import CheckpointStore


def save(store, *steps):
    for step in steps:
        store.save(step, {"step": step}, lambda folder: (folder / "weights").write_bytes(b"w" * 99))


def names(store):
    return sorted(path.name for path in store.folder.glob("step-*"))


def test_only_the_newest_are_kept(tmp_path):
    store = CheckpointStore(tmp_path, keep=2)
    assert store.latest() is None
    save(store, 1, 5, 10)
    assert names(store) == ["step-000000005", "step-000000010"]
    assert store.latest().state == {"step": 10}


def test_a_save_that_is_cut_short_leaves_no_checkpoint(tmp_path):
    store = CheckpointStore(tmp_path)
    save(store, 1)

    def fail(folder):
        (folder / "half").write_bytes(b"w")
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        store.save(2, {}, fail)
    assert store.latest().state == {"step": 1}
    save(store, 2)
    assert not (store.latest().folder / "half").exists()


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("weights", lambda path: path.write_bytes(b"w" * 98 + b"x")),
        ("weights", lambda path: path.write_bytes(b"w")),
        ("weights", lambda path: path.unlink()),
        ("checkpoint.json", lambda path: path.unlink()),
        ("checkpoint.json", lambda path: path.write_bytes(path.read_bytes()[:50])),
        ("checkpoint.json", lambda path: path.write_text("[]")),
        ("checkpoint.json", lambda p: p.write_text(p.read_text().replace('p": 9', 'p": 8'))),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, caplog, name, damage):
    store = CheckpointStore(tmp_path, keep=2)
    save(store, 3, 9)
    damage(store.folder / "step-000000009" / name)
    assert store.latest().state == {"step": 3}
    assert "step-000000009 is damaged" in caplog.text
    save(store, 6)
    assert names(store) == ["step-000000003", "step-000000006"]


def test_training_never_starts_over_silently(tmp_path):
    store = CheckpointStore(tmp_path)
    save(store, 3)
    (store.latest().folder / "weights").unlink()
    with pytest.raises(CorruptDataError, match=r"No checkpoint .* is whole"):
        store.latest()


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    store = CheckpointStore(tmp_path)
    save(store, 1, 2)
    (store.latest().folder / "checkpoint.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(DataprepError, match=r"version 2.*Upgrade"):
        store.latest()


def test_two_jobs_cannot_share_an_output(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_LOCK_WAIT_SECONDS", 0)
    first, second = CheckpointStore(tmp_path), CheckpointStore(tmp_path)
    with first.locked(), pytest.raises(DataprepError, match="Another job"), second.locked():
        pass
    with second.locked():
        save(second, 1)
