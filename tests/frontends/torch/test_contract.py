"""What eager PyTorch promises besides values: memory, strides, devices and autograd."""

import copy

import pytest

import byoc
from tests.support.devices import both_devices
from tests.support.pytorch import assert_same, both_ways, built, compiled, randn, regions, torch

F = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def shares(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


@both_devices
@both_ways
def test_results_share_memory_and_have_strides_as_in_eager_mode(way, device):
    def function(a, w):
        y = a @ w
        same = a.clone()
        return a[0], a, y, y.T, y[1:, ::2], y.expand(2, 4, 8), same, same.clone(), (a + 1).T * 2

    a, w = randn(4, 8, device=device), randn(8, 8, device=device)
    got, wanted = built(way, function, a, w)(a, w), function(a, w)
    assert_same(got, wanted, check_stride=True)
    assert [t.storage_offset() for t in got] == [t.storage_offset() for t in wanted]
    assert [[shares(x, y) for x in (a, *got)] for y in got] == [
        [shares(x, y) for x in (a, *wanted)] for y in wanted
    ]


@both_ways
def test_a_dropout_that_drops_nothing_gives_its_input(way):
    def function(a):
        y = a.exp()
        F.dropout(y, training=False).add_(1)
        return y, F.dropout(a, 0.0)

    a = randn(3, 4)
    got = built(way, function, a)(a)
    assert_same(got, function(a))
    assert shares(got[1], a)


def test_a_view_is_written_across_a_graph_break():
    def function(a):
        y = a.exp()
        row = y[1]
        torch._dynamo.graph_break()
        row.mul_(0)
        return y + 1

    assert_same(compiled(function, fullgraph=False)(randn(3, 4)), function(randn(3, 4)))


class Cache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(6, 8))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, at, new, scratch):
        self.keys.index_copy_(0, at, new)
        self.calls += 1
        scratch[:, :2] = new.mul_(2)[:, :2]
        return new @ self.keys.T, new


@both_devices
@both_ways
def test_inputs_and_buffers_are_changed_in_place(way, device):
    ours, theirs = Cache().to(device), Cache().to(device)

    def inputs(step):
        at = torch.tensor([step, 5], device=device)
        return at, randn(2, 8, device=device) + step, torch.ones(2, 3, device=device)

    fast = built(way, ours, *inputs(0))
    for step in range(3):
        given, same = inputs(step), inputs(step)
        got = fast(*given)
        assert_same((got, given, ours.state_dict()), (theirs(*same), same, theirs.state_dict()))
        assert shares(got[1], given[1])


@both_ways
def test_a_change_shows_in_an_input_that_shares_its_memory(way):
    def function(a, b):
        a.add_(1)
        return a * b

    fast = built(way, function, randn(4), randn(4))
    for cut in (lambda x: (x[:4], x[4:]), lambda x: (x[:4], x[2:6]), lambda x: (x[:4], x[:4])):
        ours, theirs = randn(8), randn(8)
        assert_same((fast(*cut(ours)), ours), (function(*cut(theirs)), theirs))


@both_devices
@both_ways
@torch.no_grad()
def test_results_follow_the_layout_of_the_input(way, device):
    model = torch.nn.Sequential(torch.nn.Conv2d(8, 16, 3), torch.nn.ReLU()).to(device)
    x = randn(2, 8, 6, 10, device=device)
    fast = built(way, model, x[..., :5].contiguous())
    last = x.contiguous(memory_format=torch.channels_last)
    for given in (x[..., :5].contiguous(), last[..., :5].clone(), x[..., ::2], last[..., 5:]):
        assert_same(fast(given), model(given), check_stride=True)


@both_ways
def test_a_move_to_the_meta_device_is_kept(way):
    a = randn(4, 4)
    got = built(way, lambda a: ((a @ a).to("meta") + 1, a + 1), a)(a)
    assert [t.device.type for t in got] == ["meta", "cpu"]


@pytest.mark.gpu
@both_ways
def test_tensors_on_the_cpu_beside_the_gpu(way):
    def function(a, w, host, number):
        y = (a @ w).cpu() + host
        return y, (host.exp().cuda() @ w) * number

    args = randn(4, 8, device="cuda"), randn(8, 8, device="cuda"), randn(4, 8), torch.tensor(3.0)
    fast = built(way, function, *args)
    assert_same(fast(*args), function(*args))
    assert regions(fast, *args) == ["cutlass.matmul"] * 2


def scaled_by_literals(a, w):
    scale = torch.sqrt(torch.tensor(a.size(-1), dtype=torch.float) * 2)
    table = (torch.arange(8) * torch.tensor([0.5] * 4 + [2.0] * 4)).to(a.device)
    table = table * torch.tensor(0.5, device=a.device) + torch.tensor([1.0] * 8, device=a.device)
    return (a @ w) / scale + table, torch.tensor(3).type_as(a) * a, scale


@both_devices
@both_ways
def test_literals_on_any_device_become_constants(way, device, builds):
    args = randn(4, 8, device=device), randn(8, 8, device=device)
    fast = built(way, scaled_by_literals, *args, fallback=False)
    for _ in range(2):
        assert_same(got := fast(*args), scaled_by_literals(*args))
        got[2].zero_()
    assert [len(mod["main"].params) for mod in builds] == [2]


@both_ways
def test_no_grad_and_detach_inside_the_function(way):
    class Model(torch.nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                frozen = super().forward(x)
            y = super().forward(x)
            return frozen, y.detach(), y, y.argmax(1), x + 1

    model, x = Model(4, 4), randn(2, 4)
    fast = built(way, model, x)
    assert [y.requires_grad for y in fast(x)] == [False, False, True, False, False]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(fast(x), model(x))
            assert not any(y.requires_grad for y in fast(x))


class Block(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.rms = torch.nn.LayerNorm(16), torch.nn.RMSNorm(16)
        self.inner, self.outer = torch.nn.Linear(16, 48), torch.nn.Linear(16, 16)
        self.statistics, self.drop = torch.nn.BatchNorm1d(5), torch.nn.Dropout(dropout)

    def forward(self, x):
        q, k, v = self.inner(self.norm(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return self.statistics(x + self.drop(F.gelu(self.outer(self.rms(mixed)))))


def gradients(model, call, x):
    torch.manual_seed(1)
    source = x.clone().requires_grad_()
    middle = source * 2
    result = call(middle)
    (result.sin().sum() + model.outer.weight.sum()).backward()
    return result, source.grad, [p.grad for p in model.parameters()], model.state_dict()


@both_devices
@pytest.mark.parametrize(
    ("way", "training"), [("compile", False), ("compile", True), ("from_torch", True)]
)
def test_a_backward_pass_gives_eagers_gradients(way, training, device):
    ours = Block(dropout=0.5 if device == "cpu" else 0).train(training).to(device)
    theirs, x = copy.deepcopy(ours), randn(3, 5, 16, device=device)
    fast = built(way, ours, x)
    assert_same(gradients(ours, fast, x), gradients(theirs, theirs, x))
    assert "cutlass.attention" in regions(fast, x)


def test_the_forward_pass_fuses_as_much_when_gradients_are_on(builds):
    model, x = Block().eval(), randn(3, 5, 16)
    fast = compiled(model)
    with torch.no_grad():
        without = regions(fast, x)
    assert regions(fast, x) == without and len(builds) == 1


def test_an_input_may_change_before_the_backward_pass():
    source = randn(4).requires_grad_()
    middle = source * 1
    result = compiled(torch.exp)(middle)
    middle.zero_()
    result.sum().backward()
    assert_same(source.grad, source.exp())


def test_a_checkpoint_inside_the_function():
    ours = Block().eval()
    theirs, x = copy.deepcopy(ours), randn(3, 5, 16)
    fast = compiled(lambda x: torch.utils.checkpoint.checkpoint(ours, x, use_reentrant=False))
    assert_same(gradients(ours, fast, x), gradients(theirs, theirs, x))


@both_devices
@both_ways
@torch.no_grad()
def test_a_later_autocast_gives_its_types(way, device):
    model, x = Block().eval().to(device), randn(3, 5, 16, device=device)
    model.statistics = torch.nn.Linear(16, 16, device=device)
    fast = built(way, model, x)
    assert_same(fast(x), model(x))
    with torch.autocast(device, torch.bfloat16):
        assert fast(x).dtype == torch.bfloat16
        assert_same(fast(x), model(x), rtol=0.03, atol=0.03)
    assert_same(fast(x), model(x))


@both_devices
@torch.no_grad()
def test_sizes_and_numbers_as_values(device):
    norm = torch.nn.LayerNorm(8, eps=0.5, device=device)

    def function(x, past, factor, shift):
        places = torch.arange(x.shape[0], device=device) + past.shape[1]
        scaled = norm(x) * factor * x.shape[0] ** -0.5 + shift // 2
        return scaled + places[:, None], x.shape[0] * 2, x[: past.shape[1]] / x.shape[0]

    fast = compiled(function, dynamic=True)
    for rows, length, *numbers in ((4, 3, 0.5, 5), (5, 2, 1.5, -7), (1, 0, 2.0, 3)):
        args = randn(rows, 8, device=device), randn(2, length, device=device), *numbers
        assert_same(fast(*args), function(*args))
    assert compiled(lambda x: x.shape[0] * 3 + 1, dynamic=True)(randn(5)) == 16


class ByRows(torch.nn.Module):
    def forward(self, a):
        return a.squeeze().softmax(0), a[:2].sum(0), a[-2:] * (3 if a.shape[0] == 1 else 1)


@both_devices
@both_ways
def test_open_sizes_that_turn_out_0_or_1(way, device):
    rows = {"dynamic_shapes": ({0: torch.export.Dim.AUTO},)}
    options = {"dynamic": True} if way == "compile" else rows
    fast = built(way, ByRows(), randn(5, 4, device=device), **options)
    for count in (5, 1, 0, 3):
        a = randn(count, 4, device=device)
        assert_same(fast(a), ByRows()(a))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: F.embedding(i, x),
        lambda x, i: x[i],
        lambda x, i: x[i % 2, i],
        lambda x, i: x.gather(1, i[None]),
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.scatter(1, i[None], 1.0),
        lambda x, i: F.one_hot(i, 3),
    ],
)
def test_an_index_out_of_range_is_an_error(function):
    fast, x = compiled(function), randn(3, 3)
    assert_same(fast(x, torch.tensor([1, 2])), function(x, torch.tensor([1, 2])))
    for bad in (3, -4, 1 << 40):
        with pytest.raises((IndexError, RuntimeError), match="ind"):
            fast(x, torch.tensor([1, bad]))


def test_a_row_that_an_open_size_does_not_have_is_an_error():
    class Row(torch.nn.Module):
        def forward(self, a):
            return a[1] + 1

    fast = byoc.from_torch(Row(), randn(4, 3), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    with pytest.raises(byoc.ByocError, match="out of"):
        fast(randn(1, 3))


def test_a_check_in_the_graph_stays():
    def function(x):
        torch._assert_async((x > 0).all(), "not positive")
        return x.log()

    fast = compiled(function)
    assert_same(fast(torch.ones(3)), torch.zeros(3))
    with pytest.raises(RuntimeError, match="not positive"):
        fast(-torch.ones(3))


DIVISIONS = {
    "floor": lambda a, b: a // b,
    "trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "remainder": lambda a, b: 7 % b + a,
    "fmod": lambda a, b: a.fmod(b),
    "in place": lambda a, b: (a + 1).floor_divide_(b),
    "in a branch": lambda a, b: torch.cond(a.sum() > 0, lambda: a % b, lambda: a + b),
}


@pytest.mark.parametrize("name", DIVISIONS)
def test_an_integer_divided_by_zero_is_an_error(name):
    function, a = DIVISIONS[name], torch.arange(-3, 9).view(4, 3)
    fast, b = compiled(function, fallback=name == "in a branch"), torch.tensor([2, -3, 5])
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fast(a, torch.tensor([2, 0, 5]))
    assert_same(fast(a, b), function(a, b))


def test_a_zero_that_divides_nothing_is_no_error():
    fast = compiled(lambda a, b: (a[:0] // b, a / b))
    a, b = torch.arange(1, 7).view(2, 3), torch.tensor([2, 0, 5])
    assert_same(fast(a, b), (a[:0] // b, a / b))


def test_an_open_size_that_turns_out_a_zero_divisor_is_an_error():
    fast = compiled(lambda a: a % (len(a) - 3), dynamic=True)
    assert_same(fast(torch.arange(5)), torch.arange(5) % 2)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fast(torch.arange(3))
