"""With `share_caches`, a present cache is its past, written in place."""

import numpy as np
import onnx
import pytest
import tvm

import byoc
from byoc.runner import flattened
from tests.support.devices import both_targets
from tests.support.onnx_nodes import onnxruntime_results, saved

GROUPED = (
    "(float[1, n, 64] q, float[1, n, 32] k, float[1, n, 32] v, float[1, 2, 8, 16] keys,"
    " float[1, 2, 8, 16] values, int32[1] last, int32 total)"
    " => (float[1, n, 64] y, float[1, 2, 8, 16] a, float[1, 2, 8, 16] b)",
    "y, a, b = ms.GroupQueryAttention <num_heads = 4, kv_num_heads = 2>"
    " (q, k, v, keys, values, last, total)",
)
SCATTERED = (
    "(float[2, 8, 4] past, float[2, 3, 4] new, int64[2] at) => (float[2, 8, 4] now, float[2, 4] y)",
    "now = TensorScatter (past, new, at)"
    " axes = Constant <value_ints = [1]> () y = ReduceSum <keepdims = 0> (now, axes)",
    24,
)


def built(path, target, **options):
    place = tvm.cpu() if target else tvm.cuda()
    mod = byoc.load(path, share_caches=True, **options)
    main = tvm.relax.VirtualMachine(byoc.compile(mod, target), place)["main"]
    return main, lambda array: tvm.runtime.tensor(array, place)


@both_targets
def test_grouped_attention_goes_on_in_one_buffer(target, tmp_path):
    path, rng = saved(tmp_path, *GROUPED), np.random.default_rng(0)
    main, tensor = built(path, target)
    theirs = list(np.zeros((2, 1, 2, 8, 16), "float32"))
    ours, total = list(map(tensor, theirs)), 0

    def call(count):
        new = [rng.standard_normal((1, count, width), "float32") for width in (64, 32, 32)]
        lengths = np.int32([total - 1]), np.array(total, "int32")
        return main(*map(tensor, new), *ours, *map(tensor, lengths)), [*new, *theirs, *lengths]

    for count in (5, 1, 1, 1):
        total += count
        got, given = call(count)
        ((wanted, *theirs),) = onnxruntime_results(onnx.load(path), [given])
        for mine, other in zip((got, *ours), (wanted, *theirs), strict=True):
            np.testing.assert_allclose(mine.numpy(), other, 1e-4, 1e-5)
    total += 1
    with pytest.raises(RuntimeError):
        call(1)


@both_targets
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_scatter_into_a_cache(dtype, target, tmp_path):
    main, tensor = built(saved(tmp_path, *SCATTERED), target, dtype=dtype)
    wanted, new = np.ones((2, 8, 4), dtype), np.arange(24, dtype=dtype).reshape(2, 3, 4)
    cache = tensor(wanted)
    (sums,) = flattened(main(cache, tensor(new), tensor(np.int64([0, 5]))))
    wanted[0, :3], wanted[1, 5:] = new
    np.testing.assert_array_equal(cache.numpy(), wanted)
    np.testing.assert_array_equal(sums, wanted.sum(1))


def test_what_cannot_be_shared_is_refused(tmp_path):
    with pytest.raises(byoc.ByocError, match="whose type cannot be converted"):
        built(saved(tmp_path, *SCATTERED), "cpu", input_dtypes={"past": "float16"})
    growing = (
        "(float[p] past, float[1] new) => (float[n] now)",
        "now = Concat <axis = 0> (past, new)",
    )
    with pytest.raises(byoc.ByocError, match="it has no cache to share"):
        built(saved(tmp_path, *growing), "cpu")
