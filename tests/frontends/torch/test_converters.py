"""Each group of operators is one model with many results, since an export takes a second."""

import math

import pytest

import byoc
from tests.support.devices import both_devices
from tests.support.pytorch import Function, randn, torch

F = torch.nn.functional


def assert_like_pytorch(function, inputs, device, others=(), dynamic=None, tolerance=1e-5):
    def placed(tensors):
        return tuple(tensor.to(device) for tensor in tensors)

    built = byoc.from_torch(
        Function(function), placed(inputs), dynamic_shapes=dynamic and (dynamic,), fallback=False
    )
    for given in (inputs, *others):
        got = {name: value.cpu() for name, value in built(*placed(given)).items()}
        wanted = function(*given)
        torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
    return built


def elementwise(x, i):
    return {
        "alpha": torch.sub(x, x.flip(0), alpha=3),
        "integer times float": i * 0.5,
        "true division": i / 2,
        "floor division": i // -3,
        "truncated": torch.div(i, 3, rounding_mode="trunc"),
        "float floor division": x // 0.3,
        "remainders": torch.stack([i % 3, torch.fmod(i, 3)]),
        "float remainders": torch.stack([x % -0.3, torch.fmod(x, 0.3)]),
        "integer against float": i > 1.5,
        "from a number": 2 - x,
        "powers": i**2 + 2**x,
        "powers of integers": (i % 19 - 9) ** (2 * i.flip(0) - 1),
        "angle of integers": torch.atan2(i, i.flip(0)),
        "root of an integer": i.abs().sqrt(),
        "whole logarithms": (2 ** (i + 9)).log2().floor() + (10 ** (i % 7)).log10().floor(),
        "logic": ((x > 0) & ~(i > 0)) | ((i == 1) ^ (x < -1)),
        "sum of bools": (x > 0) + (i > 0),
        "bools times nothing": torch.add(x > 0, i > 0, alpha=False),
        "extremes of bools": torch.maximum(x > 0, i > 0) ^ torch.minimum(x > 1, i > 1),
        "first of equal extremes": torch.stack([*(i % 3).max(1), *(i % 3).min(-1)]),
        "bits": (i & 6) | 1,
        "where": torch.where(x > 0, i, 0.5),
        "masked": x.masked_fill(i > 2, -math.inf),
        "clamped": i.clamp(-1.5, 2) + x.clamp(min=x[0]),
        "activations": F.leaky_relu(x) + F.hardswish(x) + F.softplus(x) + F.elu(x),
        "reciprocal": 1 / (i + 20),
    }


def indexing(x, i):
    rows, columns = i[:, :1] % 3 - 3, i[:1] % 2
    count = torch.arange(x.shape[1], device=x.device)
    changed = x.clone()
    changed[:, 1] = 7
    return {
        "last": x[:, -1],
        "from the end": x[:, -2:],
        "past the end": x[..., 1:99],
        "every other": x[:, 1::2],
        "negative indices": x[rows],
        "two indices": x[rows, columns],
        "apart": x[rows, :, columns],
        "inner": x[:, rows, columns],
        "counting": x[0][count[:, None], torch.arange(3, device=x.device)],
        "counting across": x[0, :3, :3][count[None, :3], count[:3, None]],
        "gathered": x.gather(2, columns.expand(3, 1, 5)),
        "chunks": torch.cat(x.chunk(2, -1)[::-1], -1),
        "unbound": x.unbind(0)[1],
        "repeated": x.repeat(1, 2, 1),
        "assigned": changed,
        "padded": F.pad(x, (1, 2), value=3.0),
        "triangle": x.tril(-1),
        "range": torch.arange(2, x.shape[1] + 2, device=x.device) * 0.5,
        "by a size": x / x.shape[1],
        "sums": x.sum(1) + x.mean(1) + x.amax(1) + x.var(1),
        "any": (x > 1).any(-1),
        "counted": (x > 0).sum() + (x > 0).cumsum(1),
        "softmax": x.log_softmax(1) + x.softmax(0),
    }


INTEGERS = torch.arange(-9, 11).reshape(4, 5)


@both_devices
def test_elementwise_operators(device):
    assert_like_pytorch(elementwise, (randn(4, 5), INTEGERS), device)


@both_devices
def test_indexing_and_reductions_along_an_open_size(device):
    length = {1: torch.export.Dim("length", min=4, max=40)}
    others = [(randn(3, 9, 8), INTEGERS)]
    assert_like_pytorch(indexing, (randn(3, 6, 8), INTEGERS), device, others, (length, None))


@both_devices
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bits_stay_16_bits_and_numbers_keep_their_digits(dtype, device):
    def function(x, image):
        return {
            "tiny factor": x * 1e4 * 1e-8 * 1e4,
            "long sum": x.abs().repeat(1, 600).mean(-1),
            "squares past the range": (x * 300).norm(dim=1) / 300,
            "hidden": x.masked_fill(x > 1, -math.inf),
            "functions": x.erf() + x.tanh() + x.cos() + F.gelu(x) + x.abs().pow(0.3),
            "pooled": F.max_pool2d(image, 3, 2, 1) + F.avg_pool2d(image, 2),
            "global": F.adaptive_avg_pool2d(image, 1),
            "groups": F.group_norm(image, 2, x[0, :8], x[1, :8]),
            "plain groups": F.group_norm(image, 4),
        }

    inputs = (randn(4, 16, dtype=dtype), randn(2, 8, 6, 6, dtype=dtype))
    assert_like_pytorch(function, inputs, device, tolerance=2 * torch.finfo(dtype).eps)


def near_zero(x):
    curves = torch.expm1, torch.log1p, F.elu, F.celu, F.selu, F.softplus, F.mish, F.logsigmoid
    return {curve.__name__: curve(x) for curve in curves}


@both_devices
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_curves_keep_their_digits_near_zero_and_are_regions(dtype, device):
    sizes = torch.cat([torch.logspace(-30, 1.9, 2000), torch.tensor([0, 1, 1e30, math.inf])])
    x = torch.cat([sizes, -sizes, torch.tensor([math.nan])]).to(dtype)
    built = byoc.from_torch(Function(near_zero), (x.to(device),), fallback=False)
    got = {name: value.cpu() for name, value in built(x.to(device)).items()}
    wanted = {name: value.to(dtype) for name, value in near_zero(x.double()).items()}
    limits = torch.finfo(dtype)
    torch.testing.assert_close(got, wanted, rtol=6 * limits.eps, atol=limits.tiny, equal_nan=True)
    assert bool(byoc.explain(built).left_behind) == (dtype == torch.float64)


@both_devices
def test_layers_keep_their_arguments(device):
    def function(x):
        assigned, masked, roots = x.clone(), x.clone(), x.sqrt().flatten(1)
        assigned[:, -3:-1] = x[:, :2] * 2
        masked[x[:, :, 0, 0] > 0] = 2.0
        return {
            "nearest": F.interpolate(x, (9, 4)),
            "bilinear": F.interpolate(x, scale_factor=1.7, mode="bilinear"),
            "corners": F.interpolate(x, (9, 4), mode="bilinear", align_corners=True),
            "pooled": F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            "groups": F.group_norm(x, 2, x[0, :, 0, 0], eps=0.1),
            "adaptive": F.adaptive_avg_pool2d(x, (4, 3)),
            "products": x.cumprod(1),
            "root mean square": F.rms_norm(x, (7,), x[0, 0, 0]),
            "selu": F.selu(x),
            "near zero": (torch.expm1(x * 1e-12) + torch.log1p(x * 1e-12)) * 1e12,
            "far from zero": torch.expm1(x) + torch.log1p(x.abs()),
            "assigned": assigned,
            "masked": masked,
            "not a number": torch.stack([roots != roots, roots == roots, roots >= roots]),
            "mean of the numbers": roots.nanmean(1),
            "largest": F.normalize(x, math.inf) + torch.linalg.vector_norm(x, -math.inf),
            "norms": sum(torch.linalg.vector_norm(x.relu(), p, (1, 2)) for p in (0, 1, 2, 3)),
            "volumes": F.max_pool3d(x, 2) + F.avg_pool3d(x, 3, 2, 1, False, False)[..., :3],
            "nothing": x[:0].reshape(3, 0),
            "any byte": (x.abs() * 9).to(torch.uint8).any(1),
        }

    assert_like_pytorch(function, (randn(2, 4, 6, 7),), device)


@both_devices
@pytest.mark.parametrize("decomposed", [False, True])
def test_an_rms_norm_becomes_a_region(decomposed, device):
    # So small that the default epsilon shows.
    x = randn(5, 64).to(device) * 1e-3
    norm = torch.nn.RMSNorm(64, device=device).requires_grad_(False)
    norm.weight.copy_(randn(64))
    program = torch.export.export(norm, (x,))
    built = byoc.from_torch(program.run_decompositions() if decomposed else program)
    assert "cutlass.rms_norm" in str(byoc.explain(built))
    torch.testing.assert_close(built(x), norm(x))


def attentions(q, k, v, seen):
    attend = F.scaled_dot_product_attention
    added = torch.where(seen, q[:, :1, :, :1], -math.inf)
    causal = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
    return {
        "scaled": attend(q, k, v, scale=0.7, enable_gqa=True),
        "causal": attend(q, k, v, is_causal=True, enable_gqa=True),
        "causal mask": attend(q, k, v, causal, enable_gqa=True),
        "boolean": attend(q, k, v, seen, scale=0.3, enable_gqa=True),
        "both": attend(q, k, v, causal & seen, enable_gqa=True),
        "additive": attend(q, k, v, added, enable_gqa=True),
        "from the bottom": attend(q, k, v, causal.flip(0, 1), enable_gqa=True),
        "no heads": attend(q[:, 0], k[:, 0], v[:, 0]),
    }


def test_attention_keeps_its_options_and_gives_zeros_where_no_key_is_seen():
    seen = randn(2, 1, 5, 7) > 0
    seen[0, 0, 1] = False
    inputs = randn(2, 4, 5, 32), randn(2, 2, 7, 32), randn(2, 2, 7, 32).flip(2), seen
    built = assert_like_pytorch(attentions, inputs, "cpu")
    assert not built(*inputs)["boolean"][0, :, 1].any()
    assert built.summary.modules[0][0].script().count('causal_mask="TopLeft"') == 2


def test_a_causal_mask_shows_in_positions_that_were_expanded():
    def function(x):
        places = torch.arange(x.shape[2]).expand(2, -1)
        seen = places[:, None, None, :] <= places[:, None, :, None]
        return {"mixed": F.scaled_dot_product_attention(x, x, x, seen)}

    length = ({2: torch.export.Dim("length")},)
    built = assert_like_pytorch(
        function, (randn(2, 1, 5, 32),), "cpu", [(randn(2, 1, 9, 32),)], length
    )
    assert 'causal_mask="TopLeft"' in built.summary.modules[0][0].script()


@both_devices
def test_no_step_changes_a_value(device):
    def function(a, w, large, small, variance):
        image, half = small.view(1, 2, 1, 2) * 300, small.view(2, 2) * 100
        return {
            "whole quotient": (a @ w / 41).int(),
            "whole quotient in 16 bits": (a.half() @ w.half() / 41).int(),
            "remainders": torch.stack([large % 3, large.fmod(3), large % math.inf, large // 7]),
            "round trip": large - large.bfloat16().float(),
            "factor": (small * 0.1).float() * 1e4,
            "wide statistics": F.batch_norm(image, variance * 0, variance).float(),
            "tiny alpha": torch.addmm(half * 0, half, half * 100, alpha=1e-9).float() * 1e3,
            "pool of nothing": F.max_pool2d(image - math.inf, (1, 2)),
            "cast to bytes": (-large[2:]).to(torch.uint8),
            "cast to bool": (large * math.nan).bool(),
        }

    large, small = torch.tensor([2e18, 1, 259, 7]), torch.tensor([1, 0.7, 3, 0.3]).half()
    inputs = torch.ones(2, 41), torch.ones(41, 8), large, small, torch.full((2,), 1e5)
    assert_like_pytorch(function, inputs, device, tolerance=1e-6)


@both_devices
def test_an_fp8_product_with_scales(device):
    def function(a, w, first, second):
        return {"y": torch._scaled_mm(a, w.T, first, second, out_dtype=torch.bfloat16)}

    a, w = (randn(rows, 32).to(torch.float8_e4m3fn) for rows in (16, 48))
    inputs = a, w, torch.tensor(0.5), torch.tensor(3.0)
    built = assert_like_pytorch(function, inputs, device, tolerance=0.02)
    assert [row.pattern for row in byoc.explain(built).regions] == ["cutlass.matmul"]


@both_devices
@pytest.mark.parametrize(
    "window", [((2, 3), 1, 0, (2, 3)), (3, 1, 1, 1), ((2, 3), (2, 1), (1, 0), (3, 2)), (4, 1, 0, 4)]
)
def test_a_fold_is_gathered(window, device):
    def function(x):
        return {"all": F.fold(x, (6, 9), *window), "one": F.fold(x[0].half(), (6, 9), *window)}

    shape = F.unfold(randn(2, 3, 6, 9), *window).shape
    assert_like_pytorch(function, [(randn(*shape) * 8).round()], device)
