"""The fit of a link, and the ranks' agreement on it. Threads with clocks of their own are ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from byoc.runtime import Link
from byoc.runtime.link import SIZES, agreed_link, fitted

NVLINK, ETHERNET = Link(12, 300e3), Link(80, 125)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BYOC_CACHE_DIR", str(tmp_path))


class Rank:
    def __init__(self, rank, link, name, board, meeting):
        self.rank, self.count, self.link, self.name = rank, len(board), link, name
        self.board, self.meeting = board, meeting
        self.seconds, self.sizes = 0, []

    def place(self):
        return f"{self.name} {self.rank}"

    def exchange(self, messages):
        self.board[self.rank] = messages
        self.meeting.wait()
        replies = [theirs[self.rank] for theirs in self.board]
        self.meeting.wait()
        return replies

    def all_reduce(self, size, calls):
        self.sizes.append(size)
        # The first call of a size connects, and one round in four is disturbed.
        delay = {1: 1.0, 3: 0.01}.get(len(self.sizes) % 4, 0)
        self.seconds += calls * self.link.all_reduce_time(size, self.count) / 1e6 + delay


def settle(links, name="card", capturing=()):
    """What each rank finds, and the sizes that it sent."""
    shared = [None] * len(links), threading.Barrier(len(links), timeout=60)
    ranks = [Rank(number, link, name, *shared) for number, link in enumerate(links)]
    with ThreadPoolExecutor(len(ranks)) as pool:
        found = pool.map(
            lambda r: agreed_link(r, r.rank not in capturing, lambda: r.seconds), ranks
        )
        found = list(found)
    assert all(link == found[0] for link in found)
    assert all(rank.sizes == ranks[0].sizes for rank in ranks)
    return found[0], sorted(set(ranks[0].sizes))


def assert_near(found, wanted, error=1e-4):
    assert vars(found) == pytest.approx(vars(wanted), rel=error)


@pytest.mark.parametrize("ranks", [2, 8, 64])
@pytest.mark.parametrize("link", [NVLINK, ETHERNET, Link(30, 20e3)])
def test_the_fit_finds_both_figures_through_noise(link, ranks):
    times = np.array([link.all_reduce_time(size, ranks) for size in SIZES])
    assert_near(fitted(SIZES, times, ranks), link)
    for noise in np.random.default_rng(0).uniform(0.95, 1.05, (20, len(SIZES))):
        assert_near(fitted(SIZES, times * noise, ranks), link, 0.15)


@pytest.mark.parametrize("times", [[900, 800, 700, 600], [50, 50, 50, 50], [1, 1000, 1e5, 1e7]])
def test_times_that_fit_no_line_still_give_a_link(times):
    link = fitted(SIZES, times, 2)
    assert 0 <= link.latency <= max(times) and 0 < link.bandwidth < np.inf


def test_every_rank_takes_the_slowest_ranks_times():
    link, sizes = settle([NVLINK, Link(20, 100e3), NVLINK])
    assert_near(link, Link(20, 100e3))
    assert sizes == list(SIZES)


def test_all_ranks_stop_early_if_one_link_is_slow():
    link, sizes = settle([NVLINK, ETHERNET])
    assert_near(link, ETHERNET)
    assert sizes == list(SIZES[:3])


def test_the_same_cards_are_measured_once():
    first, _ = settle([NVLINK] * 2)
    assert settle([ETHERNET] * 2) == (first, [])
    assert_near(settle([ETHERNET] * 2, "other card")[0], ETHERNET)
    assert_near(settle([ETHERNET] * 3)[0], ETHERNET)


def test_nothing_is_measured_while_any_rank_captures():
    assert settle([NVLINK] * 3, capturing=[2]) == (None, [])
    kept, _ = settle([NVLINK] * 3)
    assert settle([NVLINK] * 3, capturing=[2]) == (kept, [])


def test_a_damaged_record_or_a_cache_that_cannot_be_written_is_measured_again(
    tmp_path, monkeypatch
):
    settle([NVLINK] * 2)
    (record,) = tmp_path.rglob("*.link")
    record.write_text("[1, ")
    assert_near(settle([ETHERNET] * 2)[0], ETHERNET)
    monkeypatch.setenv("BYOC_CACHE_DIR", str(record))
    assert_near(settle([NVLINK] * 2)[0], NVLINK)
