"""WebDataset's ShardWriter, in two processes that each take half of the tar."""

import glob
import multiprocessing
import os
import sys
import tarfile
import zlib

import webdataset
from floor import halves


def write(tar, pattern, members):
    with (
        open(tar, "rb") as source,
        webdataset.ShardWriter(pattern, maxsize=128e6, verbose=0) as sink,
    ):
        for name, offset, size in members:
            data = os.pread(source.fileno(), size, offset)
            sink.write({"__key__": name[:-4], "bin": data, "cls": int(name.split("/")[-2])})


if __name__ == "__main__":
    action, tar, out = sys.argv[1:]
    if action == "write":
        os.mkdir(out)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.starmap(write, [(tar, f"{out}/{n}-%05d.tar", half) for n, half in halves(tar)])
    else:
        checksum = 0
        for path in glob.glob(f"{out}/*.tar"):
            with tarfile.open(path) as shard:
                files = (member for member in shard if member.name.endswith(".bin"))
                checksum += sum(
                    zlib.crc32(m.name.encode() + shard.extractfile(m).read()) for m in files
                )
        print(checksum)
