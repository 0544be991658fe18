from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from harness import FLOATS, INTEGERS, Host, assert_same, numpy_type

from byoc.runtime import Channel, CollectiveUsageError, RankMismatchError, mpi_calls

REDUCTIONS = ["sum", "prod", "min", "max", "avg"]


def inputs(dtype, ranks, size, full_range=True):
    """Every rank's values. The floats are small, so that their sums and products are exact."""
    random = np.random.default_rng(size)
    if dtype in FLOATS:
        return random.integers(-4, 5, (ranks, size)).astype(numpy_type(dtype))
    limits, divisor = np.iinfo(dtype), 1 if full_range else ranks + 1
    return random.integers(limits.min // divisor, limits.max // divisor, (ranks, size), dtype)


def reduced(values, op):
    if values.dtype.name in FLOATS:
        function = np.mean if op == "avg" else getattr(np, op)
        return function(values.astype(np.float64), axis=0).astype(values.dtype)
    if op == "avg":
        totals = values.astype(object).sum(axis=0)
        means = [abs(total) // len(values) * (-1 if total < 0 else 1) for total in totals]
        return np.array(means, values.dtype)
    return getattr(np, op)(values, axis=0).astype(values.dtype)


def every_case(target, channel, memory, dtype, piece=5):
    """Issues each kind on `target`, in place and not; yields a label, a tensor and its values."""
    rank, ranks, root = channel.rank, channel.count, channel.count - 1
    mine = slice(rank * piece, (rank + 1) * piece)

    def blank(size):
        return memory.put(np.full(size, 7, numpy_type(dtype)))

    for op in REDUCTIONS:
        values = inputs(dtype, ranks, ranks * piece, op != "avg" or "64" not in dtype)
        total = reduced(values, op)
        source = memory.put(values[rank])
        out, same = blank(ranks * piece), memory.put(values[rank])
        target.all_reduce(source, out, op=op)
        target.all_reduce(same, op=op)
        yield from [(f"all_reduce {op}", out, total), (f"all_reduce {op} in place", same, total)]

        out, same = blank(ranks * piece), memory.put(values[rank])
        target.reduce(source, out if rank == root else None, op=op, root=root)
        target.reduce(same, op=op, root=root)
        if rank == root:
            yield f"reduce {op}", out, total
        yield f"reduce {op} in place", same, total if rank == root else values[rank]

        out, same = blank(piece), memory.put(values[rank])
        target.reduce_scatter(source, out, op=op)
        target.reduce_scatter(same, same[mine], op=op)
        yield f"reduce_scatter {op}", out, total[mine]
        yield f"reduce_scatter {op} in place", same[mine], total[mine]
        yield f"the source of {op}", source, values[rank]

    values = inputs(dtype, ranks, ranks * piece)
    source = memory.put(values[rank])
    out, same = blank(ranks * piece), memory.put(values[rank])
    target.all_gather(source[mine], out)
    target.all_gather(same[mine], same)
    diagonal = np.concatenate([values[r, r * piece : (r + 1) * piece] for r in range(ranks)])
    yield from [("all_gather", out, diagonal), ("all_gather in place", same, diagonal)]

    out, same = blank(ranks * piece), memory.put(values[rank])
    target.all_to_all(source, out)
    target.all_to_all(same)
    column = values[:, mine].reshape(-1)
    yield from [("all_to_all", out, column), ("all_to_all in place", same, column)]

    out, same = blank(ranks * piece), memory.put(values[rank])
    target.broadcast(source if rank == root else None, out, root=root)
    target.broadcast(same, root=root)
    yield from [("broadcast", out, values[root]), ("broadcast in place", same, values[root])]

    if rank == 0:
        target.send(source, root)
    elif rank == root:
        out = blank(ranks * piece)
        target.recv(out, 0)
        yield "recv", out, values[0]


def check_every_kind_reduction_and_type(channel, memory):
    for dtype in INTEGERS + FLOATS:
        commands = channel.record()
        cases = list(every_case(commands, channel, memory, dtype))
        commands.submit().wait()
        for label, tensor, expected in cases:
            assert_same(memory.get(tensor), expected, f"{label} of {dtype}")


def check_immediate_calls_first_and_repeated(channel, memory):
    for dtype, piece in [("int16", 3), ("int16", 3), ("float32", 0)]:
        cases = list(every_case(channel, channel, memory, dtype, piece))
        channel.synchronize()
        for label, tensor, expected in cases:
            assert_same(memory.get(tensor), expected, f"{label} of {dtype}")


def check_a_large_message(channel, memory):
    values = np.arange(1_000_003, dtype=np.int32)
    tensor = memory.put(values * (channel.rank + 1))
    handle = channel.all_reduce(tensor, op="max")
    handle.wait()
    assert handle.done()
    np.testing.assert_array_equal(memory.get(tensor), values * channel.count)


def check_an_all_to_all_between_a_send_and_its_recv(channel, memory):
    rank, ranks = channel.rank, channel.count
    pieces = memory.put(np.full(8 * ranks, rank, np.int32))
    mine, theirs = (memory.put(np.full(8, value, np.int32)) for value in (100 + rank, -1))
    commands = channel.record().send(mine, (rank + 1) % ranks).all_to_all(pieces)
    commands.recv(theirs, (rank - 1) % ranks)
    assert commands.groups == [["send", "all_to_all", "recv"]]
    commands.submit().wait()
    assert memory.get(pieces).tolist() == np.repeat(range(ranks), 8).tolist()
    assert (memory.get(theirs) == 100 + (rank - 1) % ranks).all()


def check_host_tensors_longer_than_an_mpi_count(channel, _memory):
    with mock.patch.object(mpi_calls, "SLICE_BYTES", 16):
        for dtype in ("int8", "float64"):
            commands = channel.record()
            cases = list(every_case(commands, channel, Host(), dtype, piece=19))
            commands.submit().wait()
            for label, tensor, expected in cases:
                assert_same(tensor, expected, f"{label} of {dtype}")
        check_an_all_to_all_between_a_send_and_its_recv(channel, Host())


def check_types_that_only_move(channel, memory):
    for values in (np.array([True, False, True]), np.array([1, -3], ml_dtypes.float8_e4m3fn)):
        tensor = memory.put(values if channel.rank == 0 else np.zeros_like(values))
        channel.broadcast(tensor).wait()
        assert_same(memory.get(tensor), values)


def check_a_known_call_is_still_validated(channel, memory):
    tensor = memory.put(np.ones(16, np.float32))
    channel.all_reduce(tensor[:8], tensor[8:]).wait()
    with pytest.raises(CollectiveUsageError, match="overlap"):
        channel.all_reduce(tensor[:8], tensor[4:12])
    with pytest.raises(CollectiveUsageError, match="not contiguous"):
        channel.all_reduce(tensor[::2], memory.put(np.ones(8, np.float32)))
    with pytest.raises(CollectiveUsageError, match="DLPack"):
        channel.all_reduce(tensor[:8], [0.0] * 8)
    with pytest.raises(CollectiveUsageError, match="cannot split 1 elements"):
        channel.reduce_scatter(tensor[:1], tensor[8:9])


def check_ranks_that_disagree(channel, memory):
    odd = channel.rank == 1
    tensor = memory.put(np.ones(4094 if odd else 4096, np.float32))
    with pytest.raises(RankMismatchError, match=r"rank 0 .* 4096 float32.* rank 1 .* 4094 float32"):
        channel.all_reduce(tensor).wait()
    assert (memory.get(tensor) == 1).all()
    with pytest.raises(RankMismatchError, match=r"9 float32.* 9 int32"):
        channel.all_reduce(memory.put(np.ones(9, np.int32 if odd else np.float32))).wait()
    with pytest.raises(RankMismatchError, match=r"all_reduce\(sum\).* broadcast"):
        (channel.broadcast if odd else channel.all_reduce)(tensor[:9]).wait()
    with pytest.raises(RankMismatchError, match=r"\(sum\).*\(max\)"):
        channel.all_reduce(tensor[:9], op="max" if odd else "sum").wait()
    with pytest.raises(RankMismatchError, match=r"root 0.* root 1"):
        channel.broadcast(tensor[:9], root=int(odd)).wait()
    channel.all_reduce(tensor[:9]).wait()
    assert (memory.get(tensor[:9]) == channel.count).all()


def check_a_pair_that_disagrees(channel, memory):
    if channel.rank < 2:
        tensor, other = memory.put(np.ones(11 + channel.rank, np.float32)), 1 - channel.rank
        with pytest.raises(RankMismatchError, match=r"(?=.*send of 11)(?=.*recv of 12)"):
            (channel.recv if channel.rank else channel.send)(tensor, other).wait()
        with pytest.raises(RankMismatchError, match="one command buffer"):
            channel.send(tensor[:11], other).wait()
    channel.barrier()


def check_split(channel, memory):
    members = list(range(channel.rank % 2, channel.count, 2))[::-1]
    with channel.split(channel.rank % 2, key=-channel.rank) as half:
        assert (half.rank, half.count) == (members.index(channel.rank), len(members))
        gathered = memory.put(np.zeros(half.count, np.int64))
        half.all_gather(memory.put([channel.rank]), gathered).wait()
        assert_same(memory.get(gathered), members)
    with pytest.raises(CollectiveUsageError, match="closed"):
        half.all_gather(memory.put([channel.rank]), gathered)
    rest = channel.split(0 if channel.rank else None)
    assert (rest and rest.count) == (channel.count - 1 if channel.rank else None)


def check_from_an_mpi_communicator(channel, memory):
    from mpi4py import MPI

    backwards = MPI.COMM_WORLD.Split(0, -channel.rank)
    with Channel.from_mpi(backwards) as mirrored:
        tensor = memory.put([channel.rank])
        mirrored.broadcast(tensor, root=0).wait()
        assert_same(memory.get(tensor), [channel.count - 1])
    with pytest.raises(CollectiveUsageError, match="intracommunicator"):
        Channel.from_mpi(MPI.COMM_NULL)
