"""Mounts of buckets that can't rename a file."""

import errno
import os

import pytest

import dataprep
from readers import DataprepError
from readers.io.stores import local
from tests.inline import inline  # noqa: F401


@pytest.fixture
def source(tmp_path):
    (tmp_path / "my bucket").mkdir()
    (tmp_path / "a.csv").write_text("n,m\n1,2\n")
    return tmp_path / "a.csv"


def test_mountpoint_for_s3_is_refused_before_anything_is_written(source, tmp_path, monkeypatch):
    (tmp_path / "mounts").write_text(f"mountpoint-s3 {tmp_path}/my\\040bucket fuse rw 0 0\n")
    monkeypatch.setattr(local, "_MOUNTS", str(tmp_path / "mounts"))
    with pytest.raises(DataprepError, match=r"Mountpoint for S3.*s3://bucket"):
        dataprep.convert(source, tmp_path / "my bucket/out")
    assert not os.listdir(tmp_path / "my bucket")
    assert dataprep.convert(source, tmp_path / "my bucket too").records == 1


def test_another_mount_without_renames_gets_the_same_advice(source, tmp_path, monkeypatch):
    def replace(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(DataprepError, match=r"can't rename files.*s3://bucket"):
        dataprep.convert(source, tmp_path / "my bucket/out")
