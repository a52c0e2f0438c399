"""A stand-in for HDFS over a local folder, behind the fsspec wrapper that the real one has.

It keeps what is documented of libhdfs and Arrow's client: a missing file gives EIO, a file shows
as it grows, and a move onto a file deletes that file first and renames after.
"""

import errno
import os
import shutil
import time

import pyarrow as pa
from fsspec.implementations.arrow import ArrowFSWrapper
from pyarrow import fs

ROOT_VARIABLE = "HDFS_STAND_IN_ROOT"


class _Client:
    type_name = "hdfs"

    def __init__(self):
        self._root = os.environ[ROOT_VARIABLE]
        self._disk = fs.SubTreeFileSystem(self._root, fs.LocalFileSystem())

    def _existing(self, path):
        if not os.path.exists(self._root + path):
            raise OSError(errno.EIO, f"HDFS failed on '{path}'. Detail: [errno 5]")
        return self._root + path

    def get_file_info(self, asked):
        if isinstance(asked, fs.FileSelector):
            found = self._disk.get_file_info(fs.FileSelector(asked.base_dir.lstrip("/")))
        else:
            found = self._disk.get_file_info([path.lstrip("/") for path in asked])
        return [fs.FileInfo(f"/{e.path}", e.type, mtime=e.mtime, size=e.size) for e in found]

    def create_dir(self, path, recursive):
        os.makedirs(self._root + path, exist_ok=True)

    def delete_file(self, path):
        os.unlink(self._existing(path))

    def delete_dir(self, path):
        shutil.rmtree(self._existing(path))

    def move(self, source, target):
        source = self._existing(source)
        if os.path.isfile(self._root + target):
            self.delete_file(target)
            self.between_delete_and_rename()
        os.rename(source, self._root + target)

    def between_delete_and_rename(self):
        time.sleep(0.005)

    def open_input_file(self, path, **_):
        return pa.OSFile(self._existing(path))

    open_input_stream = open_input_file

    def open_output_stream(self, path, **_):
        os.makedirs(os.path.dirname(self._root + path), exist_ok=True)
        return pa.OSFile(self._root + path, "wb")


class HdfsStandIn(ArrowFSWrapper):
    protocol = "hdfs"
    cachable = False

    def __init__(self, **options):
        super().__init__(_Client(), **options)
