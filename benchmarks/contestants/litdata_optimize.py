"""LitData's optimize on two workers, which read the tar's members by offset."""

import functools
import os
import sys
import zlib

import litdata
from floor import halves


@functools.cache
def descriptor(tar):
    return os.open(tar, os.O_RDONLY)


def sample(tar, member):
    name, offset, size = member
    data = os.pread(descriptor(tar), size, offset)
    return {"name": name, "data": data, "label": int(name.split("/")[-2])}


if __name__ == "__main__":
    action, tar, out = sys.argv[1:]
    if action == "write":
        members = [member for _, half in halves(tar) for member in half]
        function = functools.partial(sample, tar)
        litdata.optimize(function, members, output_dir=out, chunk_bytes="128MB", num_workers=2)
    else:
        print(
            sum(zlib.crc32(s["name"].encode() + s["data"]) for s in litdata.StreamingDataset(out))
        )
