import contextlib
import fcntl
import json
import os
import shutil
import subprocess

import pytest

from dataprep.conversion.publishing import locking
from dataprep.conversion.publishing.locking import BusyError, locked


@pytest.fixture(autouse=True)
def quick_beat(monkeypatch):
    monkeypatch.setattr(locking, "_SECONDS_PER_BEAT", 0.2)


def assert_one_at_a_time(first, second):
    for holder, other in ((first, second), (second, first)):
        with locked(str(holder)) as check:
            with pytest.raises(BusyError), locked(str(other)):
                pass
            check()


def test_a_mount_that_grants_every_lock_lets_one_job_in(tmp_path, monkeypatch):
    """Each machine gets its own lock there, as each call does here."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(locking, "_BOOT_ID", tmp_path / "boot")
    (tmp_path / "boot").write_text("one machine")
    with locked(out := str(tmp_path / "out")) as check:
        (tmp_path / "boot").write_text("another")
        with pytest.raises(BusyError), locked(out):
            pass
        check()
    assert os.listdir(tmp_path) == ["boot"]


@pytest.mark.system
def test_two_fuse_mounts_and_the_disk_behind_them_let_one_job_in(tmp_path):
    if not shutil.which("bindfs"):
        pytest.skip("bindfs is missing")
    disk, *mounts = (tmp_path / name for name in ("disk", "one", "two"))
    disk.mkdir()
    with contextlib.ExitStack() as stack:
        for mount in mounts:
            mount.mkdir()
            command = ["bindfs", "--no-allow-other", disk, mount]
            if (done := subprocess.run(command, capture_output=True, timeout=60)).returncode:
                pytest.skip(f"FUSE can't mount here: {done.stderr}")
            stack.callback(subprocess.run, ["fusermount", "-u", mount], check=True, timeout=60)
        assert_one_at_a_time(*mounts)
        assert_one_at_a_time(disk, mounts[0])


def test_the_file_lock_shows_at_once_that_a_restarted_containers_job_is_gone(tmp_path, monkeypatch):
    staging = tmp_path / "_staging"
    with locked(str(tmp_path)):
        os.link(staging / "lock", tmp_path / "kept")
        lease = json.loads(next(staging.glob("lease-*")).read_text())
    staging.mkdir()
    os.rename(tmp_path / "kept", staging / "lock")
    (staging / "lease-1-0").write_text(json.dumps(lease | {"machine": "another container"}))
    monkeypatch.setattr(locking.time, "sleep", lambda _: pytest.fail("it waited"))
    with locked(str(tmp_path)) as check:
        check()
    assert not os.listdir(tmp_path)
