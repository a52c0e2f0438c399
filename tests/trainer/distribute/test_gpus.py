"""Which GPU a worker takes, and when NCCL is asked for. The GPUs here are only names."""

from unittest import mock

import pytest

from trainer.distribute.cluster import Cluster

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("workers", "wants_nccl"),
    [  # Each worker's host, its CUDA_VISIBLE_DEVICES, and how many GPUs it sees.
        ([("a", "0", 1), ("a", "1", 1), ("b", "0", 1)], True),
        ([("a", "GPU-1f", 1), ("a", "GPU-2e", 1)], True),
        ([("a", "1", 1), ("a", "1", 1)], False),
        ([("a", None, 2), ("a", None, 2)], True),
        ([("a", None, 2), ("a", None, 2), ("a", None, 2)], False),
        ([("a", "0,1", 2), ("a", "1, 0", 2)], False),
        ([("a", None, 1), ("b", None, 0)], False),
    ],
)
def test_nccl_is_asked_for_where_no_gpu_is_shared(monkeypatch, workers, wants_nccl):
    from trainer.distribute import group

    addresses = {"worker": [f"{host}:{port}" for port, (host, _, _) in enumerate(workers)]}
    config, taken = mock.Mock(), []
    monkeypatch.setattr(group.tf, "config", config)
    for number, (_, visible, count) in enumerate(workers):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        config.list_physical_devices.return_value = list(range(count))
        taken.append(group._take_one_gpu(Cluster(addresses, "worker", number)))
    member = mock.Mock(_options=None, gather=lambda _: taken)
    group.CollectiveGroup.choose_transport(member, taken[0])
    assert (member._options is not None) == wants_nccl
