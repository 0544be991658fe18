"""Quantised layers as people write them, and PyTorch's own operators on packed weights."""

import pytest

import byoc
from byoc.codegen.gemm.packed.spec import PackedSpec
from byoc.compiler import pipeline
from byoc.compiler.options import Options
from tests.support.devices import both_devices

torch = pytest.importorskip("torch")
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
    assert isinstance(spec, PackedSpec) and not spec.expands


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
