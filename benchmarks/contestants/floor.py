"""The floor: list the tar, then two processes read, CRC-32 and write its members."""

import multiprocessing
import os
import sys
import tarfile
import zlib


def halves(tar):
    with tarfile.open(tar) as archive:
        members = [(member.name, member.offset_data, member.size) for member in archive]
    return enumerate((members[: len(members) // 2], members[len(members) // 2 :]))


def copy(tar, path, members, sync):
    with open(tar, "rb") as source, open(path, "wb") as target:
        for _, offset, size in members:
            data = os.pread(source.fileno(), size, offset)
            target.write(zlib.crc32(data).to_bytes(4))
            target.write(data)
        if sync:
            target.flush()
            os.fsync(target.fileno())


if __name__ == "__main__":
    action, tar, out, *sync = sys.argv[1:]
    if action == "write":
        os.mkdir(out)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.starmap(copy, [(tar, f"{out}/{n}", half, sync) for n, half in halves(tar)])
    else:
        checksum = 0
        for number, half in halves(tar):
            with open(f"{out}/{number}", "rb") as file:
                checksum += sum(zlib.crc32(n.encode() + file.read(4 + s)[4:]) for n, _, s in half)
        print(checksum)
