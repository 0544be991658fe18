"""Attention problems: each builds its Relax module, and has a float64 reference of its own."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import tvm
from tvm import relax
from tvm.relax import op

import byoc
from byoc.runner import Runner
from tests.support.graphs import let, module
from tests.support.reference import assert_close


def const(value, dtype):
    return relax.const(tvm.runtime.tensor(np.array(value).astype(dtype)))


@dataclass(frozen=True)
class Mask:
    """`axes` are those of "bhqk" along which it varies. A `fill` of None is the dtype's minimum.

    Kinds: `bias` is dense, `additive` holds 0 and the fill, `boolean` becomes that through a
    `where`, `select` replaces scores, and `causal` is boolean, behind a lower triangle.
    """

    kind: str
    axes: str = "bqk"
    fill: float | None = -np.inf


@dataclass(frozen=True)
class Case:
    """A size may be the name of a symbol. Spellings: `operator`, `eager`, `sdpa` and `onnx`."""

    spelling: str = "operator"
    dtype: str = "float16"
    batch: int | str = 2
    heads: int = 3
    groups: int = 1
    queries: int | str = 200
    keys: int | str = 328
    depth: int = 64
    value_depth: int | None = None
    masks: tuple[Mask, ...] = ()
    causal: str | None = None
    packed: bool = False
    gain: float = 1.0  # of Q

    @property
    def scale(self):
        # Exact in every dtype, and the square of such a number.
        return 0.140625

    def fill(self, mask):
        return float(ml_dtypes.finfo(self.dtype).min) if mask.fill is None else mask.fill

    def shapes(self):
        own_heads, value_depth = self.heads // self.groups, self.value_depth or self.depth
        widths = (self.heads * self.depth, own_heads * self.depth, own_heads * value_depth)
        if self.packed:
            shapes = [(self.batch, self.queries, sum(widths), self.dtype)]
        else:
            lengths = (self.queries, self.keys, self.keys)
            shapes = [(self.batch, *pair, self.dtype) for pair in zip(lengths, widths, strict=True)]
        sizes = {"b": self.batch, "h": self.heads, "q": self.queries, "k": self.keys}
        for mask in self.masks:
            dtype = self.dtype if mask.kind in ("bias", "additive") else "bool"
            shapes.append((*(sizes[a] if a in mask.axes else 1 for a in "bhqk"), dtype))
        return shapes

    def cuts(self):
        return [self.heads * self.depth, (self.heads + self.heads // self.groups) * self.depth]

    def module(self):
        shapes = self.shapes()
        return module(lambda *tensors: self._body(*tensors), *shapes)

    def _body(self, *tensors):
        masks = list(zip(self.masks, tensors[1 if self.packed else 3 :], strict=True))
        if self.packed:
            parts = let(op.split(tensors[0], self.cuts(), axis=2))
            tensors = [let(parts[number]) for number in range(3)]
        counts = (self.heads, self.heads // self.groups, self.heads // self.groups)
        depths = (self.depth, self.depth, self.value_depth or self.depth)
        q, k, v = (
            let(op.reshape(x, [*list(x.ty.shape.values)[:2], count, depth]))
            for x, count, depth in zip(tensors, counts, depths, strict=False)
        )
        batch, queries = list(q.ty.shape.values)[:2]
        keys = k.ty.shape.values[1]
        if self.spelling == "operator":
            bias = [self._bias(mask, tensor, queries, keys) for mask, tensor in masks]
            build = op.nn.attention_bias if bias else op.nn.attention
            scale = tvm.ir.prim.FloatImm(self.dtype, self.scale)
            mixed = build(q, k, v, *bias, scale=scale, causal_mask=self.causal)
        else:
            mixed = op.permute_dims(self._spelled_out(q, k, v, masks), [0, 2, 1, 3])
        return op.reshape(mixed, [batch, queries, self.heads * depths[2]])

    def _bias(self, mask, tensor, queries, keys):
        if mask.kind == "causal":
            tensor = op.logical_and(op.tril(op.ones((queries, keys), "bool")), tensor)
        elif mask.kind != "boolean":
            return tensor
        return op.where(tensor, const(0, self.dtype), const(self.fill(mask), self.dtype))

    def _spelled_out(self, q, k, v, masks):
        def by_head(x):
            x = let(op.permute_dims(x, [0, 2, 1, 3]))
            batch, heads, length, depth = x.ty.shape.values
            if int(heads) != self.heads:
                x = op.broadcast_to(
                    op.expand_dims(x, 2), [batch, heads, self.groups, length, depth]
                )
                x = op.reshape(x, [batch, self.heads, length, depth])
            return let(op.astype(x, "float32") if self.spelling == "sdpa" else x)

        q, k, v = map(by_head, (q, k, v))
        inner, k_t = str(q.ty.dtype), op.permute_dims(k, [0, 1, 3, 2])
        if self.spelling == "sdpa":
            root = const(self.scale**0.5, inner)
            scores = let(op.matmul(q * root, k_t * root))
        else:
            scores = let(op.matmul(q, k_t) * const(self.scale, inner))
        batch, heads, queries, keys = shape = list(scores.ty.shape.values)
        for mask, tensor in masks:
            if mask.kind == "select":
                scores = let(op.where(tensor, scores, const(self.fill(mask), inner)))
            else:
                scores = let(scores + op.astype(self._bias(mask, tensor, queries, keys), inner))
        if self.spelling == "onnx":
            flat = op.nn.softmax(op.reshape(scores, [batch * heads * queries, keys]))
            weights = let(op.reshape(flat, shape))
            weights = op.where(op.isnan(weights), const(0, inner), weights)
        elif self.spelling == "sdpa":
            weights = let(op.nn.softmax(scores))
            alive = op.astype(op.logical_not(op.equal(scores, const(-np.inf, inner))), "int8")
            lost = op.logical_not(op.astype(op.max(alive, [-1], keepdims=True), "bool"))
            weights = op.where(lost, op.full_like(weights, const(0, inner)), weights)
        else:
            weights = op.astype(op.nn.softmax(op.astype(scores, "float32")), inner)
        return op.astype(op.matmul(weights, v), self.dtype)

    def inputs(self, sizes, seed=0):
        rng = np.random.default_rng(seed)
        shapes = [[sizes.get(size, size) for size in shape[:-1]] for shape in self.shapes()]
        count = len(shapes) - len(self.masks)
        arrays = [rng.standard_normal(shape, np.float32) for shape in shapes[:count]]
        arrays[0] *= self.gain
        arrays = [array.astype(self.dtype) for array in arrays]
        for mask, shape in zip(self.masks, shapes[count:], strict=True):
            kept = _kept(rng, shape)
            if mask.kind == "bias":
                arrays.append(rng.standard_normal(shape).astype(self.dtype))
            elif mask.kind == "additive":
                arrays.append(np.where(kept, 0, self.fill(mask)).astype(self.dtype))
            else:
                arrays.append(kept)
        return arrays

    def reference(self, arrays):
        count = len(arrays) - len(self.masks)
        wide = [array.astype(np.float64) for array in arrays[:count]]
        q, k, v = np.split(wide[0], self.cuts(), 2) if self.packed else wide

        def by_head(x, repeats):
            heads = self.heads // repeats
            x = x.reshape(*x.shape[:2], heads, x.shape[2] // heads)
            return np.repeat(x.swapaxes(1, 2), repeats, 1)

        q, k, v = by_head(q, 1), by_head(k, self.groups), by_head(v, self.groups)
        scores = q @ k.mT * self.scale
        queries, keys = scores.shape[2:]
        for mask, given in zip(self.masks, arrays[count:], strict=True):
            if mask.kind == "bias":
                scores = scores + given.astype(np.float64)
                continue
            kept = given == 0 if mask.kind == "additive" else given
            if mask.kind == "causal":
                kept = kept & np.tri(queries, keys, dtype=bool)
            # Only the graph's own rounding of this sum makes a fully masked row uniform.
            inner = "float32" if self.spelling == "sdpa" else self.dtype
            dropped = (
                (scores if mask.kind != "select" else 0) + np.float64(self.fill(mask))
            ).astype(inner)
            scores = np.where(kept, scores, dropped.astype(np.float64))
        if self.causal:
            diagonal = abs(keys - queries) * (self.causal == "BottomRight")
            scores = np.where(np.tri(queries, keys, diagonal, dtype=bool), scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        weights /= weights.sum(-1, keepdims=True)
        if self.spelling in ("sdpa", "onnx"):
            weights[np.isneginf(scores).all(-1)] = 0
        mixed = (weights @ v).swapaxes(1, 2)
        return mixed.reshape(*mixed.shape[:2], self.heads * v.shape[-1])


def _kept(rng, shape):
    """Padding on either side, a triangle, noise and lost rows: tiles of every kind."""
    batch, _, queries, keys = shape
    kept = np.ones(shape, bool)
    for sequence in range(batch):
        if keys > 1:
            padding = slice(keys * 3 // 8, None) if sequence % 2 else slice(keys // 2)
            kept[sequence, ..., padding] = sequence % 3 == 0 and queries > 1
        if queries > 1 and sequence % 3 == 0:
            kept[sequence] &= np.tri(queries, keys, dtype=bool)
    if queries > 1:
        noisy = kept[..., queries // 2 : queries // 2 + 9, :]
        noisy &= rng.random(noisy.shape) < 0.7
        kept[..., queries // 4, :] = False
    elif batch > 2:
        kept[2] = False
    return kept


def assert_same_attention(got, wanted, tolerance=None):
    lost = np.isnan(wanted)
    np.testing.assert_array_equal(np.isnan(got.astype(np.float32)), lost)
    assert_close(np.where(lost, np.zeros_like(got), got), np.where(lost, 0, wanted), tolerance)


def check(case, target, tolerance=None, **options):
    """One build must give the reference's values at every size."""
    runner = Runner(byoc.compile(case.module(), target, **options))
    for sizes in sizes_for(case):
        arrays = case.inputs(sizes)
        with np.errstate(all="ignore"):
            wanted = case.reference(arrays)
        assert_same_attention(runner(*arrays)[0], wanted, tolerance)


def sizes_for(case):
    if not any(isinstance(size, str) for size in (case.batch, case.queries, case.keys)):
        return [{}]
    # Ragged, whole tiles over several waves, one element, and each way to be empty.
    sizes = [(3, 131, 277), (24, 256, 384), (1, 1, 1), (0, 5, 5), (2, 0, 5), (2, 5, 0)]
    return [dict(zip("bst", values, strict=True)) for values in sizes]


SYMBOLIC = {"batch": "b", "queries": "s", "keys": "t"}
SQUARE = {"batch": "b", "queries": "s", "keys": "s"}
CASES = {
    "plain": Case(**SYMBOLIC),
    "causal grouped": Case(
        dtype="bfloat16", heads=4, groups=2, depth=128, causal="TopLeft", **SYMBOLIC
    ),
    "bottom right": Case(depth=80, value_depth=40, causal="BottomRight"),
    "operator with bias": Case(batch=30, depth=32, masks=(Mask("bias", "hqk"),)),
    "sdpa": Case("sdpa", "bfloat16", heads=6, groups=3, masks=(Mask("boolean"),), **SYMBOLIC),
    "padding": Case("sdpa", batch=40, masks=(Mask("boolean", "bk"),), keys=384),
    "packed eager": Case(
        "eager", batch=12, queries=400, keys=400, packed=True, masks=(Mask("boolean", fill=None),)
    ),
    "two masks": Case(
        "eager", depth=128, masks=(Mask("select", "qk", None), Mask("additive", "bk")), **SQUARE
    ),
    "mask by query": Case("onnx", keys=50, masks=(Mask("select", "bq"),)),
    "causal and padding": Case("sdpa", masks=(Mask("causal", "bk"),), **SQUARE),
    "fp32": Case("eager", "float32", depth=32, masks=(Mask("additive", "bk", None),), **SYMBOLIC),
    "fp32 wide": Case("onnx", "float32", depth=128, masks=(Mask("additive", "bhqk"),)),
    "odd head": Case("sdpa", depth=35, value_depth=22, masks=(Mask("boolean"),)),
    "huge scores": Case(dtype="bfloat16", gain=1e10, queries=40),
}
