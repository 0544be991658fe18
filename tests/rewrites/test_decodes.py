"""A weight's decode as a kernel: its arithmetic is read, or it stays a kernel."""

import numpy as np
import pytest
from tvm import relax, te, tirx

import byoc
from byoc.runner import Runner
from tests.support.cases import linear, mm
from tests.support.devices import both_targets
from tests.support.graphs import module

N, K = 24, 96
RNG = np.random.default_rng(0)
WORDS = RNG.integers(0, 1 << 32, (N, K // 8), "uint32")
SCALES = RNG.integers(1, 4, (N, K // 32)).astype("float16")
X = RNG.integers(-1, 2, (2, K)).astype("float16")


def decode(word=lambda k: k // 8, shift=lambda k: k % 8 * 4, mask=15, transposed=False):
    """MLC LLM's group quantisation, unless an argument changes it; and its values."""

    def kernel(words, scales):
        def code(n, k):
            shifted = words[n, word(k)] >> shift(k).astype("uint32")
            return (shifted & tirx.const(mask, "uint32")).astype("float16")

        def weight(n, k):
            return (codes[n, k] - tirx.const(7, "float16")) * scales[n, k // 32]

        codes = te.compute((N, K), code)
        if transposed:
            return te.compute((K, N), lambda k, n: weight(n, k))
        return te.compute((N, K), weight)

    k = np.arange(K)
    return kernel, ((WORDS[:, word(k)] >> shift(k) & mask) - 7) * SCALES[:, k // 32]


def checked_regions(target, constants=False, **options):
    kernel, dense = decode(**options)

    def body(x, *packed):
        packed = packed or map(relax.const, (WORDS, SCALES))
        weight = relax.BlockBuilder.current().emit_te(kernel, *packed)
        return (mm if options.get("transposed") else linear)(x, weight)

    given = [X] if constants else [X, WORDS, SCALES]
    mod = module(body, *((*array.shape, str(array.dtype)) for array in given))
    (got,) = Runner(byoc.compile(mod, target))(*given)
    np.testing.assert_array_equal(got, X @ dense.T)
    return [region.pattern for region in byoc.explain(mod).regions]


@both_targets
@pytest.mark.parametrize(
    "options",
    [{}, {"constants": True}, {"transposed": True}, {"shift": lambda k: 28 - k % 8 * 4, "mask": 3}],
)
def test_a_decode_joins_its_matmul(options, target):
    assert checked_regions(target, **options) == ["cutlass.matmul_packed"]


@pytest.mark.parametrize(
    "options", [{"word": lambda k: k % 12}, {"mask": 31}, {"shift": lambda k: k // 4}]
)
def test_other_arithmetic_stays_a_kernel(options):
    assert checked_regions("cpu", **options) == ["cutlass.matmul"]
