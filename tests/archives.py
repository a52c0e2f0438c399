"""Archives for tests, written by Python's own `tarfile`."""

import io
import random
import tarfile


def write_tar(path, entries, mode="w", **options):
    """`entries` are (name, bytes) for a file, or (name, tarfile type, link target)."""
    with tarfile.open(path, mode, **options) as tar:
        for name, *rest in entries:
            info = tarfile.TarInfo(name)
            if len(rest) == 1:
                info.size = len(rest[0])
                tar.addfile(info, io.BytesIO(rest[0]))
            else:
                info.type, info.linkname = rest
                tar.addfile(info)
    return path


def sorted_files(count, classes=4, size=40, seed=0):
    """Distinct files in class folders, sorted by class as real tars are."""
    numbers = random.Random(seed)
    return [
        (
            f"set/{i * classes // count}/{seed}-{i}.png",
            numbers.randbytes(numbers.randint(1, 2 * size)),
        )
        for i in range(count)
    ]
