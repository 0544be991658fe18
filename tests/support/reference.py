"""A float64 NumPy interpreter of Relax, which shares no code with the package."""

import functools

import ml_dtypes  # noqa: F401  (gives NumPy the names bfloat16 and float8_...)
import numpy as np
import tvm
import tvm_ffi
from scipy import special
from tvm import relax

import byoc
from byoc.runner import Runner
from tests.support import layers

TOLERANCE = {"float16": 2e-3, "bfloat16": 1e-2, "float32": 1e-5, "float8_e4m3fn": 4e-2}


def _reduction(function):
    return lambda at, x: function(
        x, at.axis and tuple(map(int, at.axis)), keepdims=bool(at.keepdims)
    )


_NUMPY_NAMES = """add subtract multiply divide maximum minimum power negative abs square exp log
    sqrt sin cos tanh where clip matmul equal not_equal less less_equal greater greater_equal
    floor ceil round broadcast_to isnan logical_not logical_and tril triu"""
_PLAIN = {name: getattr(np, name) for name in _NUMPY_NAMES.split()} | {
    "reshape": lambda x, shape: x.reshape(shape),
    "astype": lambda x: x,
    "ones": np.ones,
    "zeros": np.zeros,
    "arange": np.arange,
    "full_like": np.full_like,
    "flatten": np.ravel,
    "strided_slice": layers.strided_slice,
    "erf": special.erf,
    "sigmoid": special.expit,
    "rsqrt": lambda x: x**-0.5,
    "ewise_fma": lambda a, b, c: a * b + c,
    "nn.relu": lambda x: np.maximum(x, 0),
    "nn.silu": lambda x: x * special.expit(x),
    "nn.gelu": lambda x: x * special.ndtr(x),
    "nn.gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
}


def _scattered(attrs, data, indices, updates):
    np.put_along_axis(data := data.copy(), indices.astype(np.int64), updates, int(attrs.axis))
    return data


_WITH_ATTRS = {
    "scatter_elements": _scattered,
    "permute_dims": lambda at, x: x.transpose(None if at.axes is None else list(map(int, at.axes))),
    "expand_dims": lambda at, x: np.expand_dims(x, tuple(map(int, at.axis))),
    "nn.leakyrelu": lambda at, x: np.where(x > 0, x, at.alpha * x),
    "squeeze": lambda at, x: x.squeeze(tuple(map(int, at.axis))),
    "split": layers.split,
    "take": lambda at, x, index: np.take(x, index.astype(int), int(at.axis)),
    **{name: _reduction(getattr(np, name)) for name in ("sum", "mean", "prod")},
    "min": _reduction(functools.partial(np.min, initial=np.inf)),
    "concat": lambda at, parts: np.concatenate(parts, int(at.axis)),
    "stack": lambda at, parts: np.stack(parts, int(at.axis)),
    "flip": lambda at, x: np.flip(x, int(at.axis)),
    "repeat": lambda at, x: np.repeat(x, int(at.repeats), int(at.axis)),
    "tile": lambda at, x: np.tile(x, list(map(int, at.repeats))),
    "gather_elements": lambda at, x, index: np.take_along_axis(x, index.astype(int), int(at.axis)),
    "cumsum": lambda at, x: np.cumsum(x, int(at.axis)),
    "cumprod": lambda at, x: np.cumprod(x, int(at.axis)),
    "max": _reduction(functools.partial(np.max, initial=-np.inf)),
    "variance": _reduction(np.var),
    "argmax": lambda at, x: np.argmax(x, int(at.axis), keepdims=bool(at.keepdims)),
    **layers.OPERATORS,
}


def _wide(array):
    array = np.asarray(array)
    return array if array.dtype.kind == "b" else array.astype(np.float64)


def _is_float(ty):
    """A scalar is left out: it may be an exponent."""
    return isinstance(ty, relax.TensorType) and "float" in str(ty.dtype) and ty.ndim > 0


def size_at(expr, sizes):
    """The value of a number or an expression, given those of its symbols by name."""
    if isinstance(expr, int | tvm.ir.prim.IntImm | tvm.ir.prim.FloatImm):
        return getattr(expr, "value", expr)
    known = tvm_ffi.structural_map(
        expr, (tvm.ir.Var, lambda var: tvm.ir.prim.IntImm("int64", sizes[var.name]))
    )
    return tvm.sym.Analyzer().simplify(known).value


def interpret(mod, arrays, sizes, disturb=lambda values, dtype: values):
    """`disturb` may change each float tensor, given its dtype, as rounding would."""
    values = {param: _wide(array) for param, array in zip(mod["main"].params, arrays, strict=True)}

    def operand(expr):
        if isinstance(expr, tvm.ir.Tuple):
            return list(map(operand, expr.fields))
        return disturb(value(expr), str(expr.ty.dtype)) if _is_float(expr.ty) else value(expr)

    def value(expr):
        if tvm.ir.is_prim_expr(expr):
            return size_at(expr, sizes)
        if isinstance(expr, tvm.ir.Var):
            return values[expr]
        if isinstance(expr, tvm.ir.Tuple):
            return [value(field) for field in expr.fields]
        if isinstance(expr, tvm.ir.TupleGetItem):
            return value(expr.tuple_value)[expr.index]
        if isinstance(expr, relax.ShapeExpr):
            return [size_at(size, sizes) for size in expr.values]
        if isinstance(expr, tvm.ir.GenericConst):
            return _wide(expr.value.numpy())
        if not isinstance(expr, tvm.ir.Call):
            return expr.value
        name = expr.op.name.removeprefix("relax.")
        if name == "call_pure_packed" or name.startswith("ccl."):
            # Among one rank, a collective gives back its tensor.
            return next(value(a) for a in expr.args if isinstance(a.ty, relax.TensorType))
        args = list(map(operand, expr.args))
        result = _PLAIN[name](*args) if name in _PLAIN else _WITH_ATTRS[name](expr.attrs, *args)
        if isinstance(result, list):
            return result
        if name == "matmul" and "float8" in str(expr.args[0].ty.dtype):
            # FP8 tensor cores keep 14 bits of a sum, three more than fp16.
            terms = np.abs(args[0]) @ np.abs(args[1])
            result = result + (disturb(terms, "float16") - terms) / 8
        dtype = str(expr.ty.dtype)
        if "float" in dtype:
            return disturb(_wide(result), dtype)
        return _wide(np.asarray(result).astype(np.int64).astype(dtype))

    with np.errstate(all="ignore"):
        for block in mod["main"].body.blocks:
            for binding in block.bindings:
                values[binding.var] = value(binding.value)
    result = value(mod["main"].body.body)
    return result if isinstance(result, list) else [result]


def random_inputs(mod, sizes, seed=0):
    """A parameter whose name starts with `w` is scaled so that its products are near 1."""
    rng = np.random.default_rng(seed)
    arrays = []
    for param in mod["main"].params:
        shape, dtype = [size_at(size, sizes) for size in param.ty.shape.values], str(param.ty.dtype)
        if "float" in dtype:
            scale = max([1, *shape[-2:]]) ** -0.5 if param.name.startswith("w") else 1
            array = rng.standard_normal(shape, np.float32) * scale
        else:
            array = rng.integers(0, 2, shape) if dtype == "bool" else rng.integers(-128, 128, shape)
        arrays.append(np.asarray(array).astype(dtype))
    return arrays


def assert_close(got, wanted, tolerance=None):
    assert got.shape == np.shape(wanted)
    if str(got.dtype) not in TOLERANCE:
        np.testing.assert_array_equal(got, wanted)
        return
    tolerance = tolerance or TOLERANCE[str(got.dtype)]
    error, scale = np.abs(_wide(got) - wanted), np.linalg.norm(np.ravel(wanted))
    assert np.linalg.norm(np.ravel(error)) <= tolerance * scale
    # The norm would hide one wrong element in a large output.
    typical = scale / max(got.size, 1) ** 0.5
    assert np.all(error <= 8 * tolerance * (np.abs(wanted) + typical))


def assert_right_values(mod, target, sizes=({},), tolerance=None, **options):
    """One build must give the reference's values at each of the `sizes`."""
    runner = Runner(byoc.compile(mod, target, **options))
    for bound in sizes:
        arrays = random_inputs(mod, bound)
        for got, wanted in zip(runner(*arrays), interpret(mod, arrays, bound), strict=True):
            assert_close(got, wanted, tolerance)
