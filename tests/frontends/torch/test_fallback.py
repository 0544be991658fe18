"""What cannot be ours runs in PyTorch, between segments that stay ours."""

import logging

import pytest

import byoc
from byoc.codegen.errors import Unsupported
from byoc.frontends.torch import machine
from tests.support.devices import both_devices
from tests.support.pytorch import (
    Function,
    assert_same,
    both_ways,
    built,
    compiled,
    left_to_pytorch,
    randn,
    regions,
    torch,
)

F = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@torch.library.custom_op("tests::shifted", mutates_args=())
def shifted(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@torch.library.custom_op("tests::doubled", mutates_args=("x",))
def double(x: torch.Tensor) -> None:
    x.mul_(2)


shifted.register_fake(torch.empty_like)


def doubled(y):
    double(y)
    return y


def bags(y):
    rows = torch.arange(8, device=y.device)
    return F.embedding_bag(rows % 4, y, rows[::2])


def attention_with_wide_heads(y):
    wide = y.repeat(1, 65)[None, None]
    return F.scaled_dot_product_attention(wide, wide, wide)[0, 0, :, :8]


def in_doubles(y):
    y = y.double()
    return F.conv2d(y.view(1, 4, 2, 4), y[:, :4].reshape(4, 4, 1, 1)).view(4, 8).float()


STRANGERS = {
    "tests.shifted.default": shifted,
    "tests.doubled.default": doubled,
    "aten._fft_r2c.default": lambda y: torch.fft.irfft(torch.fft.rfft(y) * 1j),
    "aten._embedding_bag_forward_only.default": bags,
    "aten.cummin.default": lambda y: y.cummin(0).values,
    "aten.rand_like.default": lambda y: y * torch.rand_like(y) + torch.rand_like(y),
    "aten.convolution.default": in_doubles,
    "aten.scaled_dot_product_attention.default": attention_with_wide_heads,
    "aten.matmul.default": lambda y: (y.double() @ y.double().T @ y.double()).float(),
}


@both_devices
@pytest.mark.parametrize("operator", STRANGERS)
def test_the_matmuls_on_both_sides_stay_ours(operator, device):
    def function(x, w):
        return STRANGERS[operator]((x @ w).relu()) @ w

    args = randn(4, 8, device=device), randn(8, 8, device=device) / 3
    fast = compiled(function)
    results = [(torch.manual_seed(1), call(*args))[1] for call in (fast, function)]
    assert_same(*results)
    report = byoc.explain(fast, inputs=args)
    assert [row.pattern for row in report.regions].count("cutlass.matmul") == 2
    assert operator in [row.operator for row in report.in_pytorch]
    assert operator in str(report) and operator in report.to_json()


@both_devices
@both_ways
def test_sizes_that_depend_on_data(way, device):
    def function(x, w):
        y = x @ w
        rows = y[y[:, 0] > 0]
        return (rows @ w).sum(0), rows.shape[0], y * y.argmax().item()

    x, w = randn(6, 8, device=device), randn(8, 8, device=device)
    fast = built(way, function, x, w)
    for given in (x, -x, x * 0):
        assert_same(fast(given, w), function(given, w))
    assert regions(fast, x, w) == ["cutlass.matmul"] * 2


@both_devices
@both_ways
@torch.no_grad()
def test_transformer_layers_in_eval_mode(way, device):
    class Layers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            layer = torch.nn.TransformerEncoderLayer
            self.after = layer(16, 2, 32, batch_first=True)
            self.before = layer(16, 2, 32, activation="gelu", batch_first=True, norm_first=True)

        def forward(self, x, padding):
            causal = torch.ones(5, 5, dtype=torch.bool, device=x.device).triu(1)
            y = self.before(self.after(x, src_key_padding_mask=padding), causal)
            return y, self.after.self_attn(y, y, y, padding)

    model, x = Layers().eval().to(device), randn(2, 5, 16, device=device)
    padding = torch.arange(5, device=device) >= torch.tensor([[3], [5]], device=device)
    fast = built(way, model, x, padding)
    assert_same(fast(x, padding), model(x, padding))
    assert "cutlass.attention" in regions(fast, x, padding)
    assert not left_to_pytorch(fast, x, padding)


def test_bytes_are_resized_as_in_eager_mode():
    def function(x):
        return [F.interpolate(x, (7, 9), mode=mode) for mode in ("bilinear", "bicubic")]

    x = (randn(1, 3, 5, 5).sigmoid() * 255).byte()
    assert_same(compiled(function)(x), function(x))


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(8, 8), torch.nn.Linear(12, 4)
        self.lstm = torch.nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        sequence, state = self.lstm(self.first(x))
        return self.last(sequence), state


@both_devices
@both_ways
@torch._dynamo.config.patch(allow_rnn=True)
def test_a_recurrent_layer(way, device):
    model, x = Tagger().eval().to(device), randn(2, 5, 8, device=device)
    fast = built(way, model, x)
    with torch.no_grad():
        assert_same(fast(x), model(x))
        assert regions(fast, x) == ["cutlass.matmul"] * 2


@both_ways
def test_the_branches_of_a_cond_stay_ours(way):
    def function(x, w):
        return torch.cond(x.sum() > 0, lambda x, w: x @ w, lambda x, w: (x @ w).sin(), (x, w))

    x, w = randn(4, 8).abs(), randn(8, 8)
    fast = built(way, function, x, w)
    assert_same((fast(x, w), fast(-x, w)), (x @ w, (-x @ w).sin()))
    assert regions(fast, x, w) == ["cutlass.matmul"]


@both_ways
def test_an_operator_without_a_derivative_fails_only_backwards(way):
    layer, x = torch.nn.Linear(8, 8), randn(4, 8)
    model = torch.nn.Sequential(layer, Function(shifted), layer)
    fast = built(way, model, x)
    result = fast(x)
    assert_same(result, model(x))
    assert regions(fast, x) == ["cutlass.matmul"] * 2
    with pytest.raises(byoc.ByocError, match=r"no gradient.*shifted"):
        result.sum().backward()


def test_the_logger_says_what_fell_back_and_an_option_forbids_it(caplog):
    def function(x):
        return x.lgamma() + x.digamma()

    x = randn(4).abs()
    with caplog.at_level(logging.INFO, "byoc"):
        assert_same(byoc.from_torch(Function(function), x)(x), function(x))
    assert "aten.lgamma.default (node lgamma) runs in PyTorch" in caplog.text
    with pytest.raises(byoc.ByocError, match=r"fallback is off.*aten.lgamma.*aten.digamma"):
        byoc.from_torch(Function(function), x, fallback=False)
    with pytest.raises(Exception, match="fallback is off"):
        compiled(function, fallback=False)(x)
    assert_same(compiled(lambda x: x[1:].exp().T, fallback=False)(x[:, None]), x[None, 1:].exp())


def test_a_segment_that_cannot_be_built_runs_in_pytorch(monkeypatch):
    def refuse(*_):
        raise Unsupported("it is too large")

    monkeypatch.setattr(machine, "Machine", refuse)
    x = randn(3, 7)
    fast = byoc.from_torch(Function(lambda x: x @ x.T + 2), x)
    assert_same(fast(x), x @ x.T + 2)
    assert {row.reason for row in byoc.explain(fast).in_pytorch} == {
        "its segment was not built: it is too large"
    }


@pytest.mark.gpu
@pytest.mark.parametrize("stranger", [shifted, STRANGERS["aten.convolution.default"]])
def test_fallbacks_run_on_the_callers_stream_and_inside_graphs(stranger):
    def function(x, w):
        return stranger((x @ w).relu()) @ w

    x, w = randn(4, 8, device="cuda"), randn(8, 8, device="cuda") / 3
    fast, replayed, stream = (
        compiled(function),
        compiled(function, cuda_graph=True),
        torch.cuda.Stream(),
    )
    fast(x, w), torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        late = x + 1
        got = fast(late, w)
    stream.synchronize()
    assert_same(got, function(late, w))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = fast(x, w)
    for _ in range(4):
        x.normal_()
        graph.replay()
        assert_same((got, replayed(x, w)), (function(x, w),) * 2)


@pytest.mark.gpu
def test_a_table_on_the_gpu_takes_constant_indices_from_the_cpu():
    def relative_bias(table):
        distances = torch.arange(6)[:, None] - torch.arange(6) + 5
        distances[0, 1:] = 11
        return table[distances.view(-1)] * 2

    table = randn(12, 8, device="cuda")
    assert_same(compiled(relative_bias, fallback=False)(table), relative_bias(table))
