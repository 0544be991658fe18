"""When a graph is recorded. It needs no card."""

import pytest

from tests.support.pytorch import torch

from byoc.frontends.torch.replay import _Recordings  # isort: skip


def decisions(shared, addresses):
    """For three calls with each of some tensors, of which each is freed before the next."""
    recordings, found = _Recordings(shared), []
    for number, address in enumerate(addresses):
        cache = torch.zeros(4)
        found += [recordings.get(address, [cache[1:]], lambda n=number: n) for _ in range(3)]
        del cache
    return found


@pytest.mark.parametrize("addresses", [(100, 100), (100, 200)])
def test_ranks_decide_alike_whether_or_not_an_address_comes_again(addresses):
    assert decisions(True, addresses) == [None, 0, 0, None, 1, 1]


def test_a_lone_rank_keeps_its_graph_for_an_address():
    assert decisions(False, (100, 100)) == [None, 0, 0, 0, 0, 0]
