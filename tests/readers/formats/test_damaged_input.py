import random

import pytest

from tests.fuzzing import TARGETS, attempt, examples


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_bytes_are_read_or_refused_cleanly(tmp_path, name):
    numbers, sound = random.Random(0), list(examples(name, tmp_path))
    assert attempt(name, sound[0], tmp_path)
    for _ in range(200):
        data = bytearray(numbers.choice(sound))
        for _ in range(numbers.randint(1, 4)):
            at = numbers.randrange(len(data))
            data[at : at + numbers.choice([0, 1, 1, 1, 4])] = numbers.randbytes(1)
        attempt(name, bytes(data), tmp_path)
