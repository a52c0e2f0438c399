import collections
import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dataprep
from readers import DataprepError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]

COUNT = 1003
LENGTHS = np.random.default_rng(0).integers(0, 100, COUNT)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("buckets")
    tokens = [[number + 1] * length or None for number, length in enumerate(LENGTHS)]
    columns = {"id": range(COUNT), "tokens": tokens, "text": ["x" * n for n in LENGTHS]}
    pq.write_table(pa.table(columns), folder / "t.parquet")
    dataprep.convert(folder / "t.parquet", folder / "data", workers=1)
    return folder


def bucketed(source, **options):
    from readers.torch import TaskDataset

    return TaskDataset(
        source, **{"bucket_by": "tokens", "batch_size": 8, "shuffle": True} | options
    )


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


@pytest.mark.parametrize("name", ["data", "t.parquet"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_batches_are_of_similar_length_padded_and_complete(folder, name, ranks):
    datasets = [bucketed(folder / name, rank=n, world_size=ranks) for n in range(ranks)]
    batches = [batch for dataset in datasets for batch in dataset]
    assert len(batches) == sum(map(len, datasets))
    assert sorted(itertools.chain(*ids(batches))) == sorted([*range(COUNT), *datasets[0].padded])
    for batch in batches:
        lengths = LENGTHS[batch["id"]]
        assert batch["tokens.length"].tolist() == lengths.tolist()
        expected = (np.arange(lengths.max()) < lengths[:, None]) * (batch["id"][:, None] + 1)
        assert batch["tokens"].dtype == np.int64 and np.array_equal(batch["tokens"], expected)
    assert sum(batch["tokens"].size for batch in batches) < 1.06 * LENGTHS.sum()
    widths = [batch["tokens"].shape[1] for batch in batches[:20]]
    assert widths != sorted(widths)


def test_text_is_grouped_and_measured(folder):
    batch = next(iter(bucketed(folder / "data", bucket_by="text")))
    assert batch["text.length"].tolist() == list(map(len, batch["text"]))
    assert np.ptp(batch["text.length"]) < 5


def test_a_loader_with_workers_resumes_with_the_very_batches(folder):
    from readers.torch import TaskLoader

    whole, resumed = (TaskLoader(bucketed(folder / "data"), num_workers=2) for _ in range(2))
    batches = iter(whole)
    head = ids(itertools.islice(batches, 21))
    resumed.load_state_dict(json.loads(json.dumps(whole.state_dict())))
    assert (rest := ids(resumed)) == ids(batches)
    assert sorted(itertools.chain(*head, *rest)) == list(range(COUNT))


@settings(max_examples=12)
@given(
    st.lists(st.tuples(st.integers(1, 3), st.integers(3, 9), st.integers(0, 20)), max_size=2),
    st.sampled_from(["keep", "pad"]),
)
def test_ranks_and_batch_sizes_may_change_at_every_restart(folder, stops, uneven):
    seen, padded, state = [], [], None
    for ranks, size, steps in [*stops, (2, 16, None)]:
        options = {"world_size": ranks, "uneven": uneven, "batch_size": size, "shuffle_window": 150}
        datasets = [bucketed(folder / "data", rank=rank, **options) for rank in range(ranks)]
        for dataset in datasets:
            if state:
                dataset.load_state_dict(json.loads(json.dumps(state)))
            seen += itertools.chain(*ids(itertools.islice(dataset, steps)))
        padded += datasets[0].padded
        state = datasets[0].state_dict()
    assert set(seen) == set(range(COUNT))
    assert collections.Counter(seen) <= collections.Counter([*range(COUNT), *padded])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bucket_by": "token"}, "The features are: .*tokens"),
        ({"bucket_by": "id"}, "single values"),
        ({"batch_size": None}, "needs batch_size"),
    ],
)
def test_what_has_no_lengths_is_refused(folder, options, message):
    with pytest.raises(DataprepError, match=message):
        next(iter(bucketed(folder / "data", **options)))


def test_a_state_is_refused_without_its_buckets(folder):
    state = bucketed(folder / "data").state_dict()
    with pytest.raises(DataprepError, match="bucket_by"):
        bucketed(folder / "data", bucket_by=None).load_state_dict(state)
