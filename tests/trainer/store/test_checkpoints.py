import contextlib
import shutil
from pathlib import Path

import pytest

from dataprep.conversion.publishing.locking import BusyError
from readers.errors import CorruptDataError, DataprepError
from readers.io import storage
from trainer.store import checkpoints, transfer
from trainer.store.checkpoints import CheckpointStore, read_checkpoint
from trainer.store.run_folder import claim_run_folder, publish_models


def save(store, *steps):
    for step in steps:
        store.save(step, {"step": step}, lambda folder: (folder / "weights").write_bytes(b"w" * 99))


def names(store):
    """Without the random suffix that they have in a store."""
    return sorted(name[:14] for name in storage.names_in(store.folder))


def change(path, edit):
    """Replace a file with `edit(content)`, or remove it if that is None."""
    content = edit(storage.read_bytes(path))
    storage.remove(path) if content is None else storage.write_bytes(path, content)


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.slow)])
def output(request, tmp_path):
    remote = request.param == "s3"
    return f"{request.getfixturevalue('s3')}/{tmp_path.name}" if remote else str(tmp_path)


def test_only_the_newest_are_kept(output):
    store = CheckpointStore(output, keep=2)
    assert store.latest() is None
    save(store, 1, 5, 10)
    assert names(store) == ["step-000000005", "step-000000010"]
    assert store.latest().state == {"step": 10}


def test_a_save_that_is_cut_short_leaves_no_checkpoint(output):
    store = CheckpointStore(output)
    save(store, 1)

    def fail(folder):
        (folder / "half").write_bytes(b"w")
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        store.save(2, {}, fail)
    assert store.latest().state == {"step": 1}
    save(store, 2)
    assert sorted(storage.names_in(store.latest().path)) == [
        ".dataprep-checkpoint",
        "checkpoint.json",
        "weights",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("operations", range(7))
def test_a_kill_between_any_two_requests_leaves_whole_checkpoints(
    s3, monkeypatch, caplog, operations
):
    store, left = CheckpointStore(f"{s3}/kill-{operations}", keep=1), iter(range(operations))
    save(store, 1)

    def mortal(function):
        def request(*arguments):
            if any(str(one).startswith(s3) for one in arguments) and next(left, None) is None:
                raise SystemExit
            return function(*arguments)

        return request

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        for name in ("upload", "write_atomically", "remove"):
            patch.setattr(storage, name, mortal(getattr(storage, name)))
        save(store, 2)
        raise SystemExit
    assert store.latest().state == {"step": 2 if operations > 2 else 1}
    assert "damaged" not in caplog.text
    save(store, 3)
    assert names(store) == ["step-000000003"]


@pytest.mark.slow
def test_a_job_that_lost_its_lease_writes_no_checkpoint(s3):
    store = CheckpointStore(f"{s3}/taken")
    with store.locked():
        save(store, 1)
        (lease,) = (file.path for file in storage.walk(store.output) if "lease-" in file.path)
        storage.write_bytes(storage.join(storage.parent(lease), "lease-2-0"), b"{}")
        with pytest.raises(DataprepError, match="Another job"):
            save(store, 2)
    assert names(store) == ["step-000000001"]


@pytest.mark.slow
@pytest.mark.parametrize("zombie_step", [2, 9])
@pytest.mark.parametrize("late", ["upload", "write_atomically"])
def test_a_zombies_late_request_harms_nothing_of_its_successor(
    s3, monkeypatch, caplog, late, zombie_step
):
    """The zombie has checked its lease, and is cut off just before the request goes out."""
    output, request = f"{s3}/zombie-{late}-{zombie_step}", getattr(storage, late)
    zombie, successor = CheckpointStore(output, keep=1), CheckpointStore(output, keep=1)

    def cut_off(*arguments):
        monkeypatch.undo()
        (lease,) = (file.path for file in storage.walk(output) if "lease-" in file.path)
        storage.remove(lease)  # As the successor does, once it has been silent for long enough.
        stack.enter_context(successor.locked())
        assert successor.latest().state == {"step": 1}
        save(successor, 2)
        return request(*arguments)

    with contextlib.ExitStack() as stack:
        stack.enter_context(zombie.locked())
        save(zombie, 1)
        monkeypatch.setattr(storage, late, cut_off)
        with contextlib.suppress(BusyError):
            zombie.save(zombie_step, {}, lambda folder: (folder / "weights").write_bytes(b"z"))
        with pytest.raises(BusyError):
            save(zombie, 10)
        for step in (2, 3):
            if step == 3:
                save(successor, step)
            paths = storage.expand(f"{successor.folder}/step-{step:09d}*/checkpoint.json")
            states = [read_checkpoint(storage.parent(path)).state for path in paths]
            assert {"step": step} in states
        save(successor, 10)
    assert names(successor) == ["step-000000010"] and "damaged" not in caplog.text


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("weights", lambda _: b"w" * 98 + b"x"),
        ("weights", lambda _: b"w"),
        ("weights", lambda _: None),
        ("checkpoint.json", lambda _: None),
        ("checkpoint.json", lambda content: content[:50]),
        ("checkpoint.json", lambda _: b"[]"),
        ("checkpoint.json", lambda content: content.replace(b'p": 9', b'p": 8')),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, caplog, name, damage):
    store = CheckpointStore(tmp_path, keep=2)
    save(store, 3, 9)
    change(f"{store.folder}/step-000000009/{name}", damage)
    assert store.latest().state == {"step": 3}
    assert "step-000000009 is damaged" in caplog.text
    save(store, 6)
    assert names(store) == ["step-000000003", "step-000000006"]


def test_a_released_run_is_pruned_and_exported_again(tmp_path):
    released = Path(__file__).parents[2] / "fixtures/training-v1/output"
    store = CheckpointStore(shutil.copytree(released, tmp_path / "run"), keep=1)
    (tmp_path / "run/saved_model/variables").mkdir(parents=True)
    for name in ("saved_model.pb", "variables/variables.index", "notes.txt"):
        (tmp_path / "run/saved_model" / name).touch()
    claim_run_folder(store.output)
    save(store, 999)
    with transfer.local_draft(store.output) as (draft, folder):
        (folder / "model.keras").touch()
        publish_models(store, draft, folder, served=False)
    assert names(store) == ["step-000000999"]
    assert storage.names_in(f"{store.output}/saved_model") == ["notes.txt"]


def test_training_never_starts_over_silently(output):
    store = CheckpointStore(output)
    save(store, 3)
    storage.remove(f"{store.latest().path}/weights")
    with pytest.raises(CorruptDataError, match=r"No checkpoint .* is whole"):
        store.latest()


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    store = CheckpointStore(tmp_path)
    save(store, 1, 2)
    change(f"{store.latest().path}/checkpoint.json", lambda _: b'{"version": 99}')
    with pytest.raises(DataprepError, match=r"version 99.*Upgrade"):
        store.latest()


def test_two_jobs_cannot_share_an_output(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_LOCK_WAIT_SECONDS", 0)
    first, second = CheckpointStore(tmp_path), CheckpointStore(tmp_path)
    with first.locked(), pytest.raises(DataprepError, match="Another job"), second.locked():
        pass
    with second.locked():
        save(second, 1)
