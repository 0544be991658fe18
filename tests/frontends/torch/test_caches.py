"""Inputs and buffers that a model changes: the right values, and for a cache, no copy of it."""

import copy
from unittest import mock

import pytest
import tvm

import byoc
from tests.support.devices import both_devices
from tests.support.pytorch import Function, assert_same, both_ways, built, compiled, randn, torch

CACHE = (3, 2, 64, 8)


def copied_rows(cache, at, new):
    cache.index_copy_(2, at, new * 2)
    return cache.sum(2)


def indexed_rows(cache, at, new):
    cache[:, :, at - 64] = new
    return cache.amax(2)


def a_place_for_each_row(cache, at, new):
    rows = torch.arange(3, device=at.device)
    cache[rows, :, at[:1] + rows] = new[:, :, 0]
    return cache.sum(2)


def scattered(cache, at, new):
    return cache.scatter_(2, at[:, None].expand_as(new), new).sum(2)


def sliced(cache, _at, new):
    cache[1:, :, 5:9:2] = new[1:].relu()
    return cache[:2].sum(2)


def stacked_layers(cache, at, new):
    for layer in range(3):
        cache[layer].index_copy_(1, at, new[layer] + layer)
        new = new + cache[layer].sum(1, keepdim=True)
    return new


def indexed_in_a_slice(cache, at, new):
    cache[:2, 1, 3:][:, at] = new[:2, 1]
    return cache.sum(2)


def paged(cache, at, new):
    cache.view(-1, 8)[at * 7] = new[0, 0]
    return cache.sum(2)


def added_to(cache, at, new):
    cache[:, :, at] += new
    return cache.sum(2)


def read_before_and_after(cache, at, new):
    before = cache.sum(2)
    cache.index_copy_(2, at, new)
    return before * cache.sum(2)


def with_pytorch_between(cache, at, new):
    cache.index_copy_(2, at, new)
    return cache.sum(2) * torch.fft.rfft(cache.mean(2)).abs().sum()


IN_PLACE = [
    copied_rows, indexed_rows, a_place_for_each_row, scattered, sliced, stacked_layers,
    indexed_in_a_slice, paged, added_to, read_before_and_after,
]  # fmt: skip


def returned_too(cache, at, new):
    return cache.index_copy_(2, at, new)


def the_old_value_returned(cache, at, new):
    old = cache.clone()
    cache.index_copy_(2, at, new)
    return old


def the_old_value_read_later(cache, at, new):
    old = cache * 1
    cache.index_copy_(2, at, new)
    return old.sum(2) - cache.sum(2)


def the_old_value_read_by_pytorch(cache, at, new):
    spectrum = torch.fft.rfft(cache + new.sum()).abs() + torch.fft.rfft(cache).abs()
    cache.index_copy_(2, at, new)
    return spectrum


def rolled(cache, at, new):
    cache.copy_(torch.cat([cache[:, :, 2:], new], 2))
    at.add_(1)
    return cache.sum(2)


def swapped(cache, at, _new):
    first = cache[0].clone()
    cache[0], cache[1] = cache[1], first
    at.copy_(at.flip(0))
    return at * 2


COPYING = [returned_too, the_old_value_returned, the_old_value_read_later, rolled, swapped]


def steps(device):
    for step in range(4):
        yield torch.tensor([9 + step, 2], device=device), randn(3, 2, 2, 8, device=device) + step


def assert_as_eager(function, fast, device, layout=lambda cache: cache):
    """Gives the most bytes that the last call allocated at once."""
    ours, theirs = (layout(randn(*CACHE, device=device)) for _ in range(2))
    for at, new in steps(device):
        our_at, wanted = at.clone(), function(theirs, at, new).clone()
        with mock.patch.object(torch, "empty", wraps=torch.empty) as empty:
            got = fast(ours, our_at, new)
        assert_same((got, ours, our_at), (wanted, theirs, at))
    sizes = (call.args[0] for call in empty.call_args_list)
    return max((size for size in sizes if isinstance(size, int)), default=0)


def examples(device="cpu"):
    return randn(*CACHE, device=device), *next(steps(device))


@both_devices
@pytest.mark.parametrize("function", [*IN_PLACE, with_pytorch_between])
def test_a_cache_is_written_where_it_lies(function, device):
    largest = assert_as_eager(function, compiled(function), device)
    assert 0 < largest < examples()[0].nbytes / 2


@both_devices
@pytest.mark.parametrize("function", [*COPYING, the_old_value_read_by_pytorch])
def test_what_could_tell_sees_eagers_values(function, device):
    assert_as_eager(function, compiled(function), device)


@pytest.mark.parametrize("function", [copied_rows, stacked_layers, sliced, rolled])
def test_with_open_sizes(function):
    assert_as_eager(function, compiled(function, dynamic=True), "cpu")


@both_ways
@pytest.mark.parametrize(
    "layout",
    [
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(CACHE),
        lambda x: torch.cat([x, x], 3)[..., :8],
    ],
    ids=["transposed", "misaligned", "with gaps"],
)
def test_a_cache_in_any_layout(way, layout):
    cache, *others = examples()
    assert_as_eager(copied_rows, built(way, copied_rows, layout(cache), *others), "cpu", layout)


def test_a_slice_at_a_number_that_varies_is_built_once():
    def write(cache, start, new):
        cache[:, :, start : start + new.shape[2]] = new
        return cache[:, :, : start + new.shape[2]].sum(2)

    fast, ours, theirs = compiled(write, dynamic=True), randn(*CACHE), randn(*CACHE)
    for start in (4, 11, 40):
        with torch.compiler.set_stance("default" if start == 4 else "fail_on_recompile"):
            new = randn(3, 2, 5, 8) + start
            assert_same((fast(ours, start, new), ours), (write(theirs, start, new), theirs))


@pytest.mark.gpu
@pytest.mark.parametrize("function", [copied_rows, with_pytorch_between, rolled])
def test_a_cuda_graph_writes_to_the_callers_cache(function):
    fast = compiled(function, cuda_graph=True)
    for _ in range(2):
        assert_as_eager(function, fast, "cuda")


@pytest.mark.parametrize("function", [copied_rows, scattered, stacked_layers])
@pytest.mark.parametrize("row", [64, -1])
def test_a_write_outside_the_cache_is_an_error(function, row):
    cache, _, new = examples()
    with pytest.raises(IndexError, match=r"an index is out of range for axis \d, of size \d+"):
        compiled(function)(cache, torch.tensor([3, row]), new)


class Remembering(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(8, 8)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(2, 16, 8))
        self.register_buffer("count", torch.tensor(3))

    def forward(self, x):
        self.keys.index_copy_(1, self.count[None], self.project(x))
        self.values.index_copy_(1, self.count[None], x)
        self.count += 1
        return (x @ self.keys.mT).softmax(-1) @ self.values


@both_devices
@both_ways
@pytest.mark.parametrize("frozen", [False, True])
@torch.no_grad()
def test_buffers_are_the_modules_own(way, frozen, device):
    theirs = Remembering().to(device)
    ours = copy.deepcopy(theirs)
    fast = built(way, ours, randn(2, 1, 8, device=device), fallback=False, frozen_weights=frozen)
    for step in range(3):
        x = randn(2, 1, 8, device=device) + step
        assert_same((fast(x), ours.state_dict()), (theirs(x), theirs.state_dict()))


def library_of(module, inputs, folder, device):
    torch.export.save(torch.export.export(module, inputs), folder / "model.pt2")
    target = "cpu" if device == "cpu" else None
    byoc.compile(folder / "model.pt2", target).export_library(str(folder / "model.so"))
    place = tvm.cpu() if device == "cpu" else tvm.cuda()
    vm = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(folder / "model.so")), place)

    def call(*tensors):
        return torch.from_dlpack(vm["main"](*tensors))

    return call


@both_devices
@torch.no_grad()
def test_a_library_keeps_its_buffers_from_call_to_call(device, tmp_path):
    module = Remembering()
    library = library_of(module, (randn(2, 1, 8),), tmp_path, device)
    for step in range(3):
        x = randn(2, 1, 8) + step
        assert_same(library(x.to(device)).cpu(), module(x))


@pytest.mark.parametrize("function", [copied_rows, stacked_layers, paged, *COPYING])
def test_a_library_writes_to_its_inputs(function, tmp_path):
    assert_as_eager(function, library_of(Function(function), examples(), tmp_path, "cpu"), "cpu")


def test_a_model_with_state_can_be_checked(run, tmp_path):
    torch.export.save(torch.export.export(Remembering(), (randn(2, 1, 8),)), tmp_path / "m.pt2")
    status, _, errors = run("run", tmp_path / "m.pt2", "--arch", "cpu", "--check")
    assert status == 0, errors


def test_a_buffer_that_is_written_keeps_its_type(tmp_path):
    torch.export.save(torch.export.export(Remembering(), (randn(2, 1, 8),)), tmp_path / "m.pt2")
    with pytest.raises(byoc.ByocError, match="whose type cannot be converted"):
        byoc.load(tmp_path / "m.pt2", dtype="float16")
