"""Quantised layers as people write them, and PyTorch's own operators on packed weights."""

import pytest

import byoc
from byoc.codegen.gemm.packed.spec import PackedSpec
from byoc.compiler import pipeline
from byoc.compiler.options import Options
from tests.support.devices import both_devices

torch = pytest.importorskip("torch")
pointwise = pytest.importorskip("byoc.frontends.torch.converters.pointwise")
linear = torch.nn.functional.linear

N, K, GROUP = 40, 256, 64


def codes(dtype, *shape):
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max, shape, dtype=dtype)


def scales(*shape, dtype=torch.float16):
    return (torch.rand(shape) / 100 + 0.005).to(dtype)


def two_a_byte(x, q, s):
    steps = torch.stack([q & 15, q >> 4], -1).view(N, -1, GROUP).to(x.dtype) - 8
    return linear(x, (steps * s).view(N, K))


def gptq(x, q, z, s, groups, shifts):
    zeros = ((z.unsqueeze(2).expand(-1, -1, 8) >> shifts).to(torch.int8) & 15) + 1
    steps = (q.unsqueeze(1).expand(-1, 8, -1) >> shifts.unsqueeze(-1)).to(torch.int8) & 15
    return x @ (s[groups.long()] * (steps.reshape(K, N) - zeros.reshape(s.shape)[groups.long()]))


def awq(x, q, z, s):
    def unpacked(words):
        steps = words[:, :, None] >> torch.arange(0, 32, 4, device=x.device)
        return steps[:, :, [0, 4, 1, 5, 2, 6, 3, 7]].flatten(1).to(torch.int8) & 15

    zeros, s = (v.repeat_interleave(GROUP, 0) for v in (unpacked(z), s))
    return x @ ((unpacked(q) - zeros) * s)


def nf4(x, q, table, s):
    places = torch.stack([q >> 4, q & 15], -1).long()
    return linear(x, (table[places].view(-1, GROUP) * s).view(N, K).to(x.dtype))


def int8(x, q, s):
    return linear(x, q.to(x.dtype)) * s


def fp8_blocks(x, q, s):
    spread = s.repeat_interleave(128, 0).repeat_interleave(128, 1)[:N]
    return linear(x, (q.float() * spread).to(x.dtype))


def weights_of(layer):
    groups, words = K // GROUP, torch.int32
    return {
        two_a_byte: [codes(torch.uint8, N, K // 2), scales(N, groups, 1)],
        gptq: [
            codes(words, K // 8, N), codes(words, groups, N // 8), scales(groups, N),
            torch.randperm(K, dtype=words) // GROUP, torch.arange(0, 32, 4, dtype=words),
        ],
        awq: [codes(words, K, N // 8), codes(words, groups, N // 8), scales(groups, N)],
        nf4: [
            codes(torch.uint8, N * K // 2), torch.randn(16),
            scales(N * groups, 1, dtype=torch.float32),
        ],
        int8: [codes(torch.int8, N, K), scales(N)],
        torch._weight_int8pack_mm: [codes(torch.int8, N, K), scales(N)],
        fp8_blocks: [torch.randn(N, K).to(torch.float8_e4m3fn), scales(1, 2, dtype=torch.float32)],
    }[layer]  # fmt: skip


class Layer(torch.nn.Module):
    def __init__(self, function, weights):
        super().__init__()
        self.function = function
        for number, weight in enumerate(weights):
            self.register_buffer(f"w{number}", weight)

    def forward(self, x):
        return self.function(x, *self.buffers())


@torch.no_grad()
def check(layer, x, wanted, **options):
    built = byoc.from_torch(layer, (x,), fallback=False, **options)
    error = built(x).float().cpu() - wanted.float().cpu()
    assert error.norm() < torch.finfo(x.dtype).eps * 2 * wanted.float().norm().cpu()
    ((mod, _),) = built.summary.modules
    (spec,) = pipeline.partitioned(mod, Options()).specs().values()
    assert isinstance(spec, PackedSpec) and not spec.takes_many_rows


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "function", [two_a_byte, gptq, awq, nf4, int8, fp8_blocks, torch._weight_int8pack_mm]
)
def test_a_quantised_layer_is_one_region(function, frozen):
    layer, x = Layer(function, weights_of(function)), torch.randn(3, K).half()
    check(layer, x, layer(x), frozen_weights=frozen)


def packed_for_tensor_cores(steps, inner):
    """PyTorch packs in this way only on a GPU."""
    if steps.is_cuda:
        return torch._convert_weight_to_int4pack(
            (steps[:, ::2] << 4 | steps[:, 1::2]).byte(), inner
        )
    words = torch.zeros(N // 8, K // inner // 16, 32, inner // 2, dtype=torch.int32)
    for k in range(K):
        (outer, pair), lane = divmod(k // 32, inner // 2), k % 8 // 2
        words[:, outer, lane::4, pair] |= steps[:, k].view(-1, 8) << 4 * (k % 32 // 8 + k % 2 * 4)
    return words


@both_devices
@pytest.mark.parametrize("inner", [2, 8])
def test_pytorchs_int4_product(inner, device):
    steps = torch.randint(0, 16, (N, K), dtype=torch.int32).to(device)
    factors = scales(K // GROUP, N, 2, dtype=torch.bfloat16).to(device)
    x, words = torch.randn(3, K).bfloat16().to(device), packed_for_tensor_cores(steps, inner)
    layer = Layer(lambda x, w, f: torch._weight_int4pack_mm(x, w, GROUP, f), [words, factors])
    scale, zero = factors.float().repeat_interleave(GROUP, 0).unbind(-1)
    check(layer, x, layer(x) if x.is_cuda else x.float() @ ((steps.T - 8) * scale + zero))


def in_int8(rows, q, s):
    scale = rows.abs().amax(-1, keepdim=True).float().clamp(min=1e-5) / 127
    steps = (rows / scale).round().clamp(-127, 127).to(torch.int8)
    return torch._int_mm(steps, q.T) * scale * s


def between_extremes(rows, q, s):
    """As torchao spells it."""
    scale = (torch.maximum(-rows.amin(-1), rows.amax(-1)) / 127.5).clamp(min=1e-5).float()
    steps = (rows * (1 / scale[:, None])).round().clamp(-128, 127).to(torch.int8)
    return torch._int_mm(steps, q.T) * scale.reshape(-1, 1) * s


def in_fp8(rows, q, s):
    scale = rows.abs().amax(-1, keepdim=True).float().clamp(min=1e-5) / 448
    steps = (rows / scale).to(torch.float8_e4m3fn)
    return torch._scaled_mm(steps, q.T, scale, s[None], out_dtype=torch.bfloat16)


BEFORE = {
    "rms": lambda x, g: torch.nn.functional.rms_norm(x, (K,), g),
    "layer": lambda x, g: torch.nn.functional.layer_norm(x + g, (K,), g, g),
    "activation": lambda x, g: torch.nn.functional.silu(x) * g,
}


@both_devices
@pytest.mark.parametrize(
    ("before", "product"),
    [("rms", in_int8), ("layer", between_extremes), ("rms", in_fp8), ("activation", in_fp8)],
)
@torch.no_grad()
def test_rows_are_quantised_in_the_launch_that_makes_them(before, product, device):
    torch.manual_seed(0)
    q = (
        torch.randn(48, K).to(torch.float8_e4m3fn)
        if product is in_fp8
        else codes(torch.int8, 48, K)
    )
    weights = [torch.randn(K).half(), q, scales(48, dtype=torch.float32)]
    layer = Layer(lambda x, g, *w: product(BEFORE[before](x, g), *w), weights).to(device)
    x = torch.randn(32, K, device=device).half()
    built = byoc.from_torch(layer, (x,), fallback=False)
    report = byoc.explain(built)
    assert [region.pattern for region in report.regions] == ["cutlass.reduce", "cutlass.matmul"]
    assert not report.left_behind
    # A value near a step may round to either side.
    assert (built(x) - layer(x)).float().norm() < 0.01 * layer(x).float().norm()


@torch.no_grad()
def test_a_norm_that_is_also_returned_keeps_its_own_region():
    def body(x, g, *weights):
        return (rows := BEFORE["rms"](x, g)), in_int8(rows, *weights)

    layer = Layer(body, [torch.randn(K).half(), codes(torch.int8, N, K), scales(N)])
    built = byoc.from_torch(layer, (torch.randn(32, K).half(),))
    assert byoc.explain(built).regions[0].pattern == "cutlass.rms_norm"


@both_devices
@pytest.mark.parametrize("overflows_to_nan", [None, True])
def test_a_cast_to_fp8_overflows_as_pytorchs_does(overflows_to_nan, device, monkeypatch):
    values = [0, 2**-10, 1.1 * 2**-10, 0.3, 17, 448, 464, 464.1, 480, 1e9, torch.inf, torch.nan]
    x = torch.tensor([values, [-value for value in values]], device=device)
    layer = Layer(lambda x: x.to(torch.float8_e4m3fn), [])
    wanted = layer(x).float()
    if overflows_to_nan:
        monkeypatch.setattr(pointwise, "_fp8_overflows_to_nan", lambda: True)
        wanted[:, values.index(464.1) :] = torch.nan
    got = byoc.from_torch(layer, (x,), fallback=False)(x).float()
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


@both_devices
@torch.no_grad()
def test_quantised_experts_are_one_region(device):
    def experts(x, q, s, ends):
        steps = torch.stack([q & 15, q >> 4], -1).view(4, N, -1, GROUP).to(x.dtype) - 8
        return torch._grouped_mm(x, (steps * s).view(4, N, K).mT, ends)

    weights = [codes(torch.uint8, 4, N, K // 2), scales(4, N, K // GROUP, 1, dtype=torch.bfloat16)]
    layer = Layer(experts, [*weights, torch.tensor([8, 8, 24, 40], dtype=torch.int32)]).to(device)
    x = torch.randn(40, K, device=device).bfloat16()
    check(layer, x, layer(x))
