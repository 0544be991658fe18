"""The attention problems that `bench_attention` times: as Relax, and as functions of positions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import tvm
from tvm import relax
from tvm.relax import op

CAP, SEQUENCES = 50.0, 12
_TENSOR_MASKS = ("padding", "triangle", "documents")


class Work(NamedTuple):
    """`step` is `soft cap`, `ALiBi`, `bias` or `sinks`. The masks are:

    `causal`; `window`, the last `span` keys; `local`, `span` keys to each side; `packed`, causal
    sequences in a row; and as tensors `padding`, (B,1,1,S), `triangle`, (B,1,S,S), and
    `documents`, which holds what `packed` means.

    With a `group`, it is a step of decoding: one query, whose heads share K and V in such groups.
    """

    batch: int
    heads: int
    length: int
    depth: int
    mask: str = ""
    dtype: str = "float16"
    step: str = ""
    span: int = 0
    group: int = 0

    @property
    def queries(self) -> int:
        return 1 if self.group else self.length

    @property
    def operations(self) -> float:
        keys = {"causal": self.length / 2, "window": self.span, "local": 2 * self.span}
        pairs = self.queries * keys.get(self.mask, self.length)
        return 4 * self.batch * self.heads * pairs * self.depth

    def types(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and the dtype of each of our function's arguments."""
        batch, heads, length, depth = self[:4]
        found: dict[str, tuple[tuple[int, ...], str]]
        found = {"q": ((batch, self.queries, heads, depth), self.dtype)}
        found |= dict.fromkeys(
            "kv", ((batch, length, heads // (self.group or 1), depth), self.dtype)
        )
        if self.mask in _TENSOR_MASKS:
            found["kept"] = (batch, 1, 1 if self.mask == "padding" else length, length), "bool"
        if self.mask == "packed":
            found["starts"] = (SEQUENCES + 1,), "int32"
        if self.step in ("ALiBi", "sinks", "bias"):
            shape = (heads, length, length) if self.step == "bias" else (heads, 1, 1)
            found["extra"] = shape, "float32" if self.step == "ALiBi" else self.dtype
        return found


def _const(value: float, dtype: str) -> Any:
    return relax.const(tvm.runtime.tensor(np.asarray(value).astype(dtype)))


def _operator(work: Work, q: Any, k: Any, v: Any, **more: Any) -> Any:
    if "kept" in more:
        fills = (_const(value, work.dtype) for value in (0, -np.inf))
        return op.nn.attention_bias(q, k, v, op.where(more["kept"], *fills))
    causal = "TopLeft" if work.mask else None
    if "starts" in more:
        starts, longest = more["starts"], _const(work.length, "int32")
        return op.nn.attention_var_len(q, k, v, starts, longest, starts, longest, None, causal)
    window = tvm.ir.prim.IntImm("int32", work.span) if work.span else None
    return op.nn.attention(q, k, v, causal_mask=causal, window_size=window)


def _spelled_out(work: Work, emit: Any, q: Any, k: Any, v: Any, **more: Any) -> Any:
    """As Transformers does it."""
    q, v = (op.permute_dims(x, [0, 2, 1, 3]) for x in (q, v))
    wide = "float32" if work.step == "ALiBi" else work.dtype
    scores = op.matmul(q, op.permute_dims(k, [0, 2, 3, 1]), out_dtype=wide)
    scores *= _const(work.depth**-0.5, wide)
    ahead = emit(op.arange(work.length) - op.expand_dims(op.arange(work.length), 1))
    if work.step == "soft cap":
        scores = op.tanh(scores / _const(CAP, wide)) * _const(CAP, wide)
    elif work.step in ("ALiBi", "bias"):
        scores += more["extra"] * op.astype(ahead, wide) if work.step == "ALiBi" else more["extra"]
    if work.mask:
        span, kept = _const(work.span, "int64"), more.get("kept", ahead <= _const(0, "int64"))
        if work.mask == "window":
            kept = op.logical_and(kept, op.negative(ahead) < span)
        kept = op.abs(ahead) <= span if work.mask == "local" else kept
        scores += op.where(kept, _const(0, wide), _const(-np.inf, wide))
    if work.step == "sinks":
        sinks = op.broadcast_to(more["extra"], [work.batch, work.heads, work.length, 1])
        both = op.nn.softmax(op.concat([scores, sinks], -1))
        weights = op.strided_slice(both, [3], [0], [work.length])
    else:
        weights = op.astype(op.nn.softmax(scores), work.dtype)
    return op.permute_dims(op.matmul(weights, v), [0, 2, 1, 3])


def module(works: Sequence[Work]) -> tvm.IRModule:
    """A function for each work, named `work0`, `work1`..."""
    builder = relax.BlockBuilder()
    for number, work in enumerate(works):
        params = {name: relax.Var(name, relax.TensorType(*t)) for name, t in work.types().items()}
        with builder.function(f"work{number}", list(params.values())):
            with builder.dataflow():
                if work.step or work.mask in ("local", "documents"):
                    result = builder.emit_output(_spelled_out(work, builder.emit, **params))
                else:
                    result = builder.emit_output(_operator(work, **params))
            builder.emit_func_output(result)
    return builder.get()


class Problem:
    """A work with its random masks and biases. Its methods take indices as FlexAttention's do."""

    def __init__(self, work: Work, device: str = "cuda") -> None:
        self.work, self._device, length = work, device, work.length
        # PyTorch's own generator is of no more use after a capture that failed.
        self._generator = torch.Generator(device).manual_seed(0)
        self.positions = torch.arange(length, device=device)
        self.lengths = torch.randint(length // 2, length + 1, (work.batch,), device=device)
        cuts = torch.randint(length, (SEQUENCES - 1,)).sort().values.tolist()
        self.starts = torch.tensor([0, *cuts, length], device=device, dtype=torch.int32)
        self.sequence = torch.bucketize(self.positions, self.starts, right=True)
        if "extra" in work.types():
            self.extra = self._random("extra")
        if work.step == "ALiBi":
            self.extra = (0.5 ** torch.linspace(1, 8, work.heads, device=device)).view(-1, 1, 1)

    def _random(self, name: str) -> torch.Tensor:
        shape, dtype = self.work.types()[name]
        return torch.randn(
            shape, generator=self._generator, device=self._device, dtype=getattr(torch, dtype)
        )

    def sees(self, batch: Any, _head: Any, query: Any, key: Any) -> Any:
        mask, span = self.work.mask, self.work.span
        if mask == "local":
            return (query - key).abs() <= span
        seen = key >= 0 if mask in ("", "padding") else key <= query
        if mask == "window":
            return seen & (query - key < span)
        if mask in ("packed", "documents"):
            return seen & (self.sequence[query] == self.sequence[key])
        return seen & (key < self.lengths[batch]) if mask in _TENSOR_MASKS else seen

    def changed(self, score: Any, _batch: Any, head: Any, query: Any, key: Any) -> Any:
        if self.work.step == "ALiBi":
            return score + self.extra[head, 0, 0] * (key - query)
        if self.work.step == "bias":
            return score + self.extra[head, query, key]
        return CAP * torch.tanh(score / CAP) if self.work.step == "soft cap" else score

    def _indices(self) -> tuple[torch.Tensor, ...]:
        batch, heads = (torch.arange(size, device=self._device) for size in self.work[:2])
        return (
            batch.view(-1, 1, 1, 1),
            heads.view(-1, 1, 1),
            self.positions[: self.work.queries, None],
            self.positions,
        )

    def arguments(self) -> list[torch.Tensor]:
        """Ours, with Q, K and V of their own."""
        found = [self._random(name) for name in "qkv"]
        for name, (shape, _) in list(self.work.types().items())[3:]:
            given = self.sees(*self._indices()) if name == "kept" else getattr(self, name)
            found.append(given.expand(shape).clone(memory_format=torch.contiguous_format))
        return found

    def addend(self) -> torch.Tensor | None:
        """The `attn_mask` that SDPA needs for its mask and its bias, if any."""
        if self.work.mask in ("", "causal") and not self.work.step:
            return None
        indices, zero = self._indices(), torch.zeros((1, 1, 1, 1), device=self._device)
        addend = self.changed(zero, *indices).where(self.sees(*indices), -torch.inf)
        return addend.to(getattr(torch, self.work.dtype)).contiguous()

    def corner(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """The result of the last sequence's last head, in float64."""
        q, k, v = (x[-1, :, -1].double() for x in tensors[:3])
        indices = (-1, -1, *self._indices()[2:])
        scores = self.changed(q @ k.T * self.work.depth**-0.5, *indices)
        scores = scores.where(self.sees(*indices), -torch.inf)
        sink = self.extra[-1].item() if self.work.step == "sinks" else -torch.inf
        return torch.nn.functional.pad(scores, (0, 1), value=sink).softmax(-1)[:, :-1] @ v
