"""Small rows are held and encoded by column, which must change no byte of a dataset."""

import pytest

import dataprep
from tests.archives import sorted_files, write_tar

# The hook hands back one dict again and again. A subclass of dict is encoded row by row.
HOOK = """
row = {kind}()

def prepare_data(file, filename):
    number = int(filename.split("-")[-1][:-4])
    row.clear()
    row.update(name=filename + "é" * (number % 3), data=file.read(), size=number**5)
    odd = [("size", -1), ("size", 2**63), ("name", "\\ud800"), ("data", bytes(5000)), ("more", 1)]
    row.update(odd[number % 400 - 50 :][:1] if 50 <= number % 400 else ())
    return None if number % 700 == 9 else row
"""


@pytest.mark.parametrize(
    "options",
    [{"split": "train=0.7,test=0.3", "records_per_file": 450}, {"shard_size": 300_000}],
    ids=str,
)
def test_the_shards_are_those_of_single_rows(tmp_path, hook_file, options):
    tar = write_tar(tmp_path / "in.tar", sorted_files(5000, size=700))
    shards = []
    for kind in ("dict", "__import__('collections').OrderedDict"):
        hook, out = hook_file(HOOK.format(kind=kind), f"{len(kind)}.py"), tmp_path / str(len(kind))
        result = dataprep.convert(tar, out, hook=hook, on_error="skip", workers=1, **options)
        assert result.records == 5000 - 2 * 13 - 8
        shards.append({path.name: path.read_bytes() for path in out.rglob("*.recordio")})
    assert shards[0] and shards[0] == shards[1]
