"""TVM's own paged cache, with the kernels that it brings, between two of our matmuls."""

import numpy as np
import scipy.special
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm import kv_cache

import byoc
from byoc.remainder.tvm_kernels import cuda_target
from byoc.runner import Runner
from tests.support.devices import both_targets

HEADS, DEPTH = 2, 64
WIDTH = HEADS * DEPTH


class Layer(nn.Module):
    def __init__(self, target):
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, False), nn.Linear(WIDTH, WIDTH, False)
        self.target = target

    def create(self, batch, total, chunk, page, slides):
        return kv_cache.TIRPagedKVCache(
            "mha", batch, total, chunk, page, slides, relax.ShapeExpr([0, 1]), 1, HEADS, HEADS,
            DEPTH, DEPTH, 0, 0, kv_cache.RopeMode.NONE, 1, 10000, {}, relax.prim_value(0), DEPTH,
            False, "float32", self.target,
        )  # fmt: skip

    def forward(self, x, cache):
        qkv = nn.op.reshape(self.qkv(x), (1, x.shape[1], 3 * HEADS, DEPTH))
        mixed = cache.attention_with_fused_qkv(0, qkv, HEADS, DEPTH**-0.5)
        return self.out(nn.op.reshape(mixed, x.shape))


def exported(target):
    plain = {"param_mode": "plain", "effect_mode": "none"}
    sizes = dict.fromkeys(["batch", "total", "chunk", "page", "slides"], int)
    x, cache = nn.spec.Tensor([1, "n", WIDTH], "float32"), nn.spec.Object(kv_cache.PagedKVCache)
    spec = {
        "create": {**sizes, "$": plain | {"param_mode": "none"}},
        "forward": {"x": x, "cache": cache, "$": plain},
    }
    return Layer(target).export_tvm(spec)[0]


def attended(x, qkv, out):
    q, k, v = (x @ qkv.T).reshape(len(x), 3, HEADS, DEPTH).transpose(1, 2, 0, 3)
    scores = np.where(np.tri(len(x)), q @ k.swapaxes(1, 2) * DEPTH**-0.5, -np.inf)
    return (scipy.special.softmax(scores, -1) @ v).swapaxes(0, 1).reshape(x.shape) @ out.T


@both_targets
def test_a_prompt_and_two_steps(target):
    mod = exported(tvm.target.Target("llvm") if target else cuda_target("sm_90a"))
    assert [row.pattern for row in byoc.explain(mod).regions].count("cutlass.matmul") == 2
    runner, rng = Runner(byoc.compile(mod, target)), np.random.default_rng(0)
    x, *weights = (rng.standard_normal((n, WIDTH), "float32") for n in (20, 3 * WIDTH, WIDTH))
    weights = [weight / np.float32(WIDTH**0.5) for weight in weights]
    cache = runner.vm["create"](*(tvm_ffi.Shape([size]) for size in (1, 64, 32, 16, 0)))

    def on_cache(name, *args):
        tvm.get_global_func(f"vm.builtin.kv_state_{name}")(cache, *args)

    on_cache("add_sequence", 0)
    for start, end in ((0, 18), (18, 19), (19, 20)):
        on_cache("begin_forward", tvm_ffi.Shape([0]), tvm_ffi.Shape([end - start]))
        rows, *held = (tvm.runtime.tensor(t, runner.device) for t in (x[None, start:end], *weights))
        got = runner.vm["forward"](rows, cache, *held).numpy()[0]
        on_cache("end_forward")
        np.testing.assert_allclose(got, attended(x[:end], *weights)[start:], 1e-3, 1e-4)
