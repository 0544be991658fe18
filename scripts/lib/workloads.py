"""The GEMM benchmark's problems, and how each is written in Relax."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tvm
from tvm import relax
from tvm.relax import op

from byoc.codegen.gemm.spec import GemmSpec
from byoc.compiler import pipeline
from byoc.compiler.options import Options

FP8 = "float8_e4m3fn"


@dataclass(frozen=True)
class Work:
    """`x @ w.T`, followed by what `form` names."""

    label: str
    m: int
    n: int
    k: int
    form: str = "plain"
    dtype: str = "float16"
    batch: int = 1

    def parameters(self) -> list[tuple[str, tuple[int, ...], str]]:
        outer = (self.batch,) if self.batch > 1 else ()
        shapes = {"x": (*outer, self.m, self.k), "w": (*outer, self.n, self.k)}
        if self.form in ("gated", "qkv"):
            shapes["w2"] = shapes["w"]
        if self.form == "qkv":
            shapes["w3"] = shapes["w"]
        if "bias" in self.form:
            shapes["bias"] = (self.n,)
        if "residual" in self.form:
            shapes["residual"] = (self.m, self.n)
        found = [(name, shape, self.dtype) for name, shape in shapes.items()]
        if self.dtype == FP8:
            scales = ((self.m, 1), (1, self.n)) if self.form == "row scales" else ((), ())
            found += [("x_scale", scales[0], "float32"), ("w_scale", scales[1], "float32")]
        return found

    def result(self, p: dict[str, Any]) -> Any:
        def product(weight: str, out_dtype: str | None = None) -> Any:
            transposed = op.permute_dims(p[weight], [0, 2, 1] if self.batch > 1 else [1, 0])
            return op.matmul(p["x"], transposed, out_dtype)

        if self.dtype == FP8:
            return op.astype(product("w", "float32") * p["x_scale"] * p["w_scale"], "bfloat16")
        if self.form == "qkv":
            return relax.Tuple([product(name) for name in ("w", "w2", "w3")])
        y = product("w") + p["bias"] if "bias" in p else product("w")
        if "residual" in p:
            return y + p["residual"]
        if self.form == "gated":
            return op.nn.silu(y) * product("w2")
        return {"bias gelu": op.nn.gelu, "bias relu": op.nn.relu}.get(self.form, lambda y: y)(y)


def module(works: Sequence[Work]) -> tvm.IRModule:
    """Function `work<i>` computes `works[i]`."""
    builder = relax.BlockBuilder()
    for number, work in enumerate(works):
        params = {n: relax.Var(n, relax.TensorType(shape, t)) for n, shape, t in work.parameters()}
        with builder.function(f"work{number}", list(params.values())):
            with builder.dataflow():
                result = builder.emit_output(work.result(params))
            builder.emit_func_output(result)
    return builder.get()


_BASIC = [
    Work("square", 4096, 4096, 4096),
    Work("square", 8192, 8192, 8192),
    Work("BERT up", 4096, 3072, 768),
    Work("BERT down", 4096, 768, 3072),
    Work("Llama up", 2048, 14336, 4096),
    Work("scores", 512, 512, 64, batch=96),
    Work("values", 512, 64, 512, batch=96),
    Work("batched", 1024, 1024, 1024, batch=16),
    Work("decode", 16, 4096, 4096),
    Work("decode", 256, 4096, 4096),
]
_PLAIN = [
    Work("BERT QKV", 4096, 2304, 768),
    Work("BERT out", 4096, 768, 768),
    Work("BERT up", 4096, 3072, 768),
    Work("BERT down", 4096, 768, 3072),
    Work("BERT up", 256, 3072, 768),
    Work("BERT down", 256, 768, 3072),
    Work("ViT-B QKV", 6304, 2304, 768),
    Work("ViT-B up", 6304, 3072, 768),
    Work("ViT-B down", 6304, 768, 3072),
    Work("ViT-L up", 3152, 4096, 1024),
    Work("prefill QKV", 2048, 6144, 4096),
    Work("prefill out", 2048, 4096, 4096),
    Work("prefill up", 2048, 14336, 4096),
    Work("prefill down", 2048, 4096, 14336),
    Work("prefill out", 512, 4096, 4096),
    Work("prefill out", 8192, 4096, 4096),
    Work("decode QKV", 1, 6144, 4096),
    Work("decode out", 16, 4096, 4096),
    Work("decode up", 16, 14336, 4096),
    Work("decode down", 64, 4096, 14336),
    Work("decode up", 128, 14336, 4096),
    Work("decode out", 256, 4096, 4096),
    Work("decode logits", 32, 128256, 4096),
    Work("GPT-2 logits", 1024, 50257, 768),
    Work("scores", 512, 512, 64, batch=96),
    Work("values", 512, 64, 512, batch=96),
    Work("scores", 128, 128, 64, batch=384),
    Work("scores", 2048, 2048, 128, batch=32),
    Work("values", 2048, 128, 2048, batch=32),
]
_FUSED = [
    Work("BERT up", 4096, 3072, 768, "bias gelu"),
    Work("BERT up", 256, 3072, 768, "bias gelu"),
    Work("ViT-B up", 6304, 3072, 768, "bias gelu", "bfloat16"),
    Work("ViT-L up", 3152, 4096, 1024, "bias relu"),
    Work("BERT out", 4096, 768, 768, "bias residual"),
    Work("BERT down", 4096, 768, 3072, "bias residual"),
    Work("ViT-B down", 6304, 768, 3072, "bias residual", "bfloat16"),
    Work("prefill out", 2048, 4096, 4096, "residual", "bfloat16"),
    Work("decode down", 16, 4096, 14336, "residual", "bfloat16"),
    Work("prefill MLP", 2048, 14336, 4096, "gated", "bfloat16"),
    Work("decode MLP", 16, 14336, 4096, "gated", "bfloat16"),
    Work("SmolLM2 MLP", 4096, 1536, 576, "gated", "bfloat16"),
]
_FP8 = [
    Work("prefill QKV", 2048, 6144, 4096),
    Work("prefill up", 2048, 14336, 4096),
    Work("prefill down", 2048, 4096, 14336),
    Work("decode up", 16, 14336, 4096),
    Work("decode out", 128, 4096, 4096),
]
_FP32 = [
    Work("BERT QKV", 1024, 2304, 768, "bias"),
    Work("BERT out", 1024, 768, 768, "bias residual"),
    Work("BERT up", 1024, 3072, 768, "bias gelu"),
    Work("BERT down", 1024, 768, 3072, "bias residual"),
    Work("square", 4096, 4096, 4096),
    Work("BERT out", 128, 768, 768),
    Work("decode out", 16, 4096, 4096),
    Work("values", 512, 64, 512, batch=96),
]
_QKV_WIDTHS = [("BERT", 768), ("Llama-2", 4096)]

SUITES = {
    "basic": _BASIC,
    "plain": [replace(work, dtype=dtype) for work in _PLAIN for dtype in ("float16", "bfloat16")],
    "fused": _FUSED,
    "fp8": [replace(w, form=f"{s} scales", dtype=FP8) for w in _FP8 for s in ("tensor", "row")],
    "fp32": [replace(work, dtype="float32") for work in _FP32],
    "qkv": [Work(label, m, k, k, "qkv") for label, k in _QKV_WIDTHS for m in (16, 256, 4096)],
}


def nearest_work(spec: GemmSpec) -> Work:
    """With as much of its epilogue as cuBLASLt fuses too. Outputs side by side become one."""
    steps = {step.op.removeprefix("fast_") for step in spec.epilogue}
    varying = {kind[1:] for kind in spec.operand_kinds(spec.outputs[0])}
    has_bias, has_residual = (False, True) in varying, (True, True) in varying
    if spec.batch.factor > 1:
        form = "plain"
    elif spec.products > 1:
        form = "gated"
    elif has_residual:
        form = "bias residual" if has_bias else "residual"
    elif not has_bias:
        form = "plain"
    elif steps & {"gelu", "gelu_tanh", "silu"}:
        form = "bias gelu"
    else:
        form = "bias relu" if "maximum" in steps else "bias"
    n = sum(output.n.factor for output in spec.outputs)
    return Work("", spec.m.factor, n, spec.k.factor, form, spec.a_dtype, spec.batch.factor)


def suites_in(file: Path) -> dict[str, list[Work]]:
    """Of a file that `list_gemms` wrote."""
    suites: dict[str, list[Work]] = {}
    for work in (Work(**fields) for fields in json.loads(file.read_text())):
        kind = "fp32" if work.dtype == "float32" else "plain" if work.form == "plain" else "fused"
        suites.setdefault(f"models, {kind}", []).append(work)
    return suites


def problem_of(work: Work) -> GemmSpec:
    (spec,) = pipeline.partitioned(module([work]), Options()).specs().values()
    assert isinstance(spec, GemmSpec)
    return spec.concrete()
