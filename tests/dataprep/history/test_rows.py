import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from dataprep.history.rows import RowHasher

COLUMNS = st.lists(st.none() | st.lists(st.none() | st.integers(0, 1), max_size=2), max_size=6)


def digest(values, step):
    hasher, array = RowHasher(), pa.array(values, pa.list_(pa.int8()))
    for start in range(0, len(values), step):
        hasher.add(array[start : start + step])
    return hasher.digest()


@given(COLUMNS, COLUMNS, st.integers(1, 4))
def test_a_digest_follows_the_values_and_not_the_cuts(one, other, step):
    assert digest(one, step) == digest(one, 99)
    for changed in (other, [*one, None], [None, *one], one[::-1]):
        assert (digest(one, step) == digest(changed, step)) == (one == changed)
