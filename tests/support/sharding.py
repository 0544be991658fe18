"""Runs the ranks of a sharded module as threads of this process, on the CPU back end."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np

import byoc
from byoc.compiler import pipeline
from byoc.compiler.options import Options
from byoc.runner import Runner
from byoc.sharding.report import Sharding

_DONE = SimpleNamespace(wait=lambda: None)
_own = threading.local()


class _Channel:
    """As much of a channel as regions use. It holds the ranks to the same groups of calls."""

    def __init__(self, rank, board, barrier):
        self.rank, self.count, self._board, self._barrier = rank, len(board), board, barrier

    def _everyones(self, item):
        self._board[self.rank] = item
        self._barrier.wait()
        items = list(self._board)
        self._barrier.wait()
        return items

    def all_gather(self, send, recv):
        recv.copyfrom(np.stack(self._everyones(send.numpy())))
        return _DONE

    def _run(self, calls):
        forms = self._everyones([(kind, send.size, send.dtype) for kind, send, *_ in calls])
        assert forms == [forms[0]] * self.count
        for kind, send, recv, *_ in calls:
            sent = np.stack(self._everyones(send.flatten()))
            if kind != "all_gather":
                sent = sent.sum(0, np.int64 if sent.dtype.kind in "iu" else np.float64)
            own = np.split(sent, self.count)[self.rank] if kind == "reduce_scatter" else sent
            recv[...] = own.reshape(recv.shape)
        return _DONE

    def record(self):
        calls = []
        return SimpleNamespace(
            collective=lambda *call: calls.append(call), submit=lambda: self._run(calls)
        )


class Ranks:
    """Calls every rank's runner with the same arrays, and gives each one's results."""

    def __init__(self, runners):
        board, self._barrier = [None] * len(runners), threading.Barrier(len(runners), timeout=60)
        self.runners = runners
        self._channels = [_Channel(rank, board, self._barrier) for rank in range(len(runners))]

    def each(self, work):
        """The futures of `work(runner)`."""

        def on_rank(channel, runner):
            _own.channel = channel
            try:
                return work(runner)
            except AssertionError:
                self._barrier.abort()
                raise

        with (
            mock.patch("byoc.runtime.default_channel", lambda: _own.channel),
            mock.patch("byoc.runtime.named_channel", lambda _: _own.channel),
            ThreadPoolExecutor(len(self.runners)) as pool,
        ):
            return [
                pool.submit(on_rank, *both)
                for both in zip(self._channels, self.runners, strict=True)
            ]

    def __call__(self, *arrays, function="main"):
        futures = self.each(lambda runner: runner(*arrays, function=function))
        for future in futures:
            if not isinstance(future.exception(), threading.BrokenBarrierError):
                future.result()
        first, *others = (future.result() for future in futures)
        for results in others:
            for a, b in zip(first, results, strict=True):
                assert a.tobytes() == b.tobytes(), "the ranks' results differ"
        return first


class Sharded(Ranks):
    """`reports` are each rank's, and `regions` the names of its regions."""

    def __init__(self, mod, count, **options):
        self.modules = [byoc.shard(mod, rank, count, **options) for rank in range(count)]
        self.reports = list(map(Sharding.of, self.modules))
        explained = [pipeline.explained(own, Options("cpu")) for own in self.modules]
        self.regions = [[row.pattern for row in report.regions] for _, report in explained]
        # A joined matmul travels in chunks, so the ranks must agree on more than the collectives.
        exchanges = [[name for name in names if name.startswith("nccl.")] for names in self.regions]
        assert exchanges == [exchanges[0]] * count
        super().__init__([Runner(pipeline.built(parts, Options("cpu"))) for parts, _ in explained])

    @property
    def kinds(self):
        return [row.kind for row in self.reports[0].collectives]

    @property
    def share(self):
        """The largest rank's, of the weights."""
        return max(report.held / report.bytes for report in self.reports)


def whole(mod):
    return Runner(byoc.compile(mod, "cpu"))


def assert_close(got, wanted, tolerance=1e-4):
    assert len(got) == len(wanted)
    for a, b in zip(got, wanted, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = a.astype(np.float64), b.astype(np.float64)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max(initial=0))
