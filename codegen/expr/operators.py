"""The scalar language's operators. Each is one row, from which every pass takes what it knows."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from enum import Flag, auto
from typing import Any

import numpy as np


class Trait(Flag):
    NONE = 0
    PICKS = auto()  # one of its operands, up to the sign; so it never rounds
    ARITHMETIC = auto()  # sums, products and quotients, which every type of float has
    JUMPS = auto()  # a change in an operand's last bit may change the result by far more
    BOUNDED = auto()  # its result is of ordinary size, however large its operand is
    GATES = auto()  # its result is no larger than its operand
    GROWS = auto()  # an operand of ordinary size may take it beyond fp16's range


@dataclass(frozen=True)
class _Row:
    """`relax` is its name there, without `relax.`; None if only rewriting leads to it."""

    relax: str | None
    _: KW_ONLY
    traits: Trait = Trait.NONE
    attributes: tuple[str, ...] = ()  # of the Relax call, as further fp32 operands
    fused: bool = True  # whether epilogues grow through it


@dataclass(frozen=True)
class Operator(_Row):
    """A step of its own. `cuda` has its C++ for each kind of value that it takes.

    A kind is `float`, `int`, `long` or `bool`, and is that of the last operand. `{type}` is the
    type that the result is stored in.
    """

    cuda: Mapping[str, str]
    numpy: Callable[..., Any]
    instructions: int = 1  # roughly, for each element

    @property
    def arity(self) -> int:
        places = re.findall(r"{(\d)}", "".join(self.cuda.values()))
        return len(set(places)) - len(self.attributes)

    def takes(self, kind: str) -> bool:
        return kind in self.cuda


@dataclass(frozen=True)
class Spelled(_Row):
    """Other operators' steps, all of one type.

    `spell` calls its first argument with an operator's key and its operands; a float is a constant.
    """

    spell: Callable[..., Any]

    @property
    def arity(self) -> int:
        return len(inspect.signature(self.spell).parameters) - 1 - len(self.attributes)

    def takes(self, kind: str) -> bool:
        def step(name: str, *operands: Any) -> bool:
            return OPERATORS[name].takes(kind) and all(x is not False for x in operands)

        return self.spell(step, *[True] * (self.arity + len(self.attributes)))

    def numpy(self, *operands: Any) -> Any:
        return self.spell(lambda name, *args: OPERATORS[name].numpy(*args), *operands)


def floats(text: str) -> dict[str, str]:
    return {"float": text}


def integers(text: str) -> dict[str, str]:
    """`{unsigned}` is the unsigned type of the kind, and `{bits}` its width."""
    kinds = {"int": ("unsigned", "32"), "long": ("uint64_t", "64")}
    return {k: text.replace("{unsigned}", u).replace("{bits}", n) for k, (u, n) in kinds.items()}


def bools(text: str) -> dict[str, str]:
    return {"bool": text}


def numbers(text: str) -> dict[str, str]:
    return floats(text) | integers(text)


def wrapping(text: str) -> dict[str, str]:
    """Integers compute without a sign, since nvcc takes it that those with one never overflow."""
    unsigned = re.sub(r"{\d}", r"{unsigned}(\g<0>)", text)
    return floats(text) | {kind: f"{kind}({own})" for kind, own in integers(unsigned).items()}


def _special(name: str) -> Callable[..., Any]:
    def call(x: Any) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(x)

    return call


_erf, _sigmoid, _normal_cdf = map(_special, ("erf", "expit", "ndtr"))


def _rounded_once(a: Any, b: Any, c: Any) -> Any:
    return np.multiply(a, b, dtype=np.float64) + c


def _gelu(x: Any) -> Any:
    return x * _normal_cdf(x)


def _gelu_tanh(x: Any) -> Any:
    return x * _sigmoid(2 * 0.7978845608028654 * (x + 0.044715 * x * x * x))


def _selu(x: Any) -> Any:
    return 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x))


def _softplus(x: Any, beta: Any, threshold: Any) -> Any:
    return np.where(x * beta > threshold, x, np.log1p(np.exp(x * beta)) / beta)


def _sign(x: Any) -> Any:
    """Of a NaN it is zero, as in PyTorch."""
    return np.where(x > 0, 1, np.where(x < 0, -1, 0))


# What a division toward zero leaves, and whether that quotient lies above the floor. An integer
# divided by zero gives zero, as in NumPy.
_REST, _INT_REST = "fmodf({0}, {1})", "({1} == 0 || {1} == -1 ? 0 : {0} % {1})"
_ABOVE = f"({_REST} * copysignf(1, {{1}}) < 0)"
_FLOOR = f"rintf(({{0}} - {_REST}) / {{1}}) - {_ABOVE}"
_INT_ABOVE = f"({_INT_REST} != 0 && ({_INT_REST} ^ {{1}}) < 0)"

PICKS, ARITHMETIC, JUMPS, BOUNDED, GATES, GROWS = Trait
# Built libraries and tuning records hold these keys.
OPERATORS: dict[str, Operator | Spelled] = {
    "add": Operator("add", wrapping("{0} + {1}"), np.add, traits=ARITHMETIC),
    "subtract": Operator("subtract", wrapping("{0} - {1}"), np.subtract, traits=ARITHMETIC),
    "multiply": Operator("multiply", wrapping("{0} * {1}"), np.multiply, traits=ARITHMETIC),
    "divide": Operator("divide", floats("{0} / {1}"), np.divide, 10, traits=ARITHMETIC),
    "square": Spelled("square", lambda f, x: f("multiply", x, x), traits=ARITHMETIC | GROWS),
    "multiply_add": Spelled(
        "ewise_fma", lambda f, a, b, c: f("add", f("multiply", a, b), c), traits=ARITHMETIC),
    "fast_multiply_add": Operator(None, floats("fmaf({0}, {1}, {2})"), _rounded_once),
    "power": Operator("power", floats("powf({0}, {1})"), np.power, 60),

    "maximum": Operator("maximum", numbers("byoc::maximum({0}, {1})"), np.maximum, traits=PICKS),
    "minimum": Operator("minimum", numbers("byoc::minimum({0}, {1})"), np.minimum, traits=PICKS),
    "negative": Operator("negative", wrapping("-{0}"), np.negative, traits=PICKS),
    "abs": Operator(
        "abs", floats("abs({0})") | integers("{0} < 0 ? -{unsigned}({0}) : {0}"), np.abs,
        traits=PICKS),
    "where": Operator(
        "where", numbers("{0} ? {1} : {2}") | bools("{0} ? {1} : {2}"), np.where, traits=PICKS),
    "relu": Spelled("nn.relu", lambda f, x: f("maximum", x, 0.0), traits=PICKS),
    "clip": Spelled(
        "clip", lambda f, x, low, high: f("maximum", f("minimum", x, high), low), traits=PICKS),

    "floor": Operator("floor", floats("floorf({0})"), np.floor, 4, traits=JUMPS),
    "ceil": Operator("ceil", floats("ceilf({0})"), np.ceil, 4, traits=JUMPS),
    "round": Operator("round", floats("rintf({0})"), np.rint, 4, traits=JUMPS),
    "trunc": Operator("trunc", floats("truncf({0})"), np.trunc, 4, traits=JUMPS, fused=False),
    "sign": Operator(
        "sign", numbers("({0} > 0) - ({0} < 0)"), _sign, 3, traits=JUMPS | BOUNDED, fused=False),
    "mod": Operator(
        "mod", floats(_REST) | integers(_INT_REST), np.fmod, 30, traits=JUMPS, fused=False),
    "floor_mod": Operator(
        "floor_mod",
        floats(f"{_ABOVE} ? {_REST} + {{1}} : copysignf({_REST}, {{1}})")
        | integers(f"{_INT_REST} + {_INT_ABOVE} * {{1}}"),
        np.mod, 35, traits=JUMPS, fused=False),
    "floor_divide": Operator(
        "floor_divide",
        floats(f"{{1}} == 0 ? {{0}} / {{1}} : copysignf({_FLOOR}, {{0}} / {{1}})")
        | integers("{1} == 0 || {1} == -1 ? {unsigned}({0}) * {1} : {0} / {1} - " + _INT_ABOVE),
        np.floor_divide, 50, traits=JUMPS, fused=False),

    "exp": Operator("exp", floats("expf({0})"), np.exp, 10, traits=GROWS),
    "fast_exp": Operator(None, floats("byoc::fast_exp({0})"), np.exp, 3),
    "log": Operator("log", floats("logf({0})"), np.log, 22, traits=BOUNDED),
    "sqrt": Operator("sqrt", floats("sqrtf({0})"), np.sqrt, 10),
    "rsqrt": Operator("rsqrt", floats("rsqrtf({0})"), lambda x: 1 / np.sqrt(x), 5),
    "erf": Operator("erf", floats("erff({0})"), _erf, 26, traits=BOUNDED),
    "fast_erf": Operator(None, floats("byoc::fast_erf({0})"), _erf, 16),
    "log_add_exp": Operator(
        "log_add_exp",
        floats("({0} > {1} ? {0} : {1}) + log1pf(expf({0} == {1} ? 0 : -fabsf({0} - {1})))"),
        np.logaddexp, 40, fused=False),
    "sin": Operator("sin", floats("sinf({0})"), np.sin, 25, traits=BOUNDED, fused=False),
    "cos": Operator("cos", floats("cosf({0})"), np.cos, 25, traits=BOUNDED, fused=False),
    "tan": Operator("tan", floats("tanf({0})"), np.tan, 30, fused=False),
    "asin": Operator("asin", floats("asinf({0})"), np.arcsin, 25, fused=False),
    "acos": Operator("acos", floats("acosf({0})"), np.arccos, 25, fused=False),
    "atan": Operator("atan", floats("atanf({0})"), np.arctan, 20, traits=BOUNDED, fused=False),
    "atan2": Operator("atan2", floats("atan2f({0}, {1})"), np.arctan2, 45, fused=False),
    "sinh": Operator("sinh", floats("sinhf({0})"), np.sinh, 25, traits=GROWS, fused=False),
    "cosh": Operator("cosh", floats("coshf({0})"), np.cosh, 15, traits=GROWS, fused=False),
    "tanh": Operator("tanh", floats("tanhf({0})"), np.tanh, 18, traits=BOUNDED),
    "asinh": Operator("asinh", floats("asinhf({0})"), np.arcsinh, 45, fused=False),
    "acosh": Operator("acosh", floats("acoshf({0})"), np.arccosh, 45, fused=False),
    "atanh": Operator("atanh", floats("atanhf({0})"), np.arctanh, 35, fused=False),

    "sigmoid": Operator("sigmoid", floats("byoc::sigmoid({0})"), _sigmoid, 8, traits=BOUNDED),
    "silu": Operator(
        "nn.silu", floats("byoc::silu({0})"), lambda x: x * _sigmoid(x), 8, traits=GATES),
    "gelu": Operator("nn.gelu", floats("byoc::gelu({0})"), _gelu, 48, traits=GATES),
    "fast_gelu": Operator(None, floats("byoc::fast_gelu<{type}>({0})"), _gelu, 12),
    "gelu_tanh": Operator(
        "nn.gelu_tanh", floats("byoc::gelu_tanh({0})"), _gelu_tanh, 9, traits=GATES),
    "leaky_relu": Operator(
        "nn.leakyrelu", floats("{0} > 0 ? {0} : {0} * {1}"),
        lambda x, slope: np.where(x > 0, x, x * slope), 3, traits=GATES, attributes=("alpha",)),
    "selu": Operator(
        "nn.selu", floats("1.05070099f * ({0} > 0 ? {0} : 1.67326324f * expm1f({0}))"), _selu, 25,
        fused=False),
    "softplus": Operator(
        "nn.softplus", floats("{0} * {1} > {2} ? {0} : log1pf(expf({0} * {1})) / {1}"), _softplus,
        50, attributes=("beta", "threshold"), fused=False),

    "equal": Operator("equal", numbers("{0} == {1}") | bools("{0} == {1}"), np.equal),
    "not_equal": Operator(
        "not_equal", numbers("{0} != {1}") | bools("{0} != {1}"), np.not_equal),
    "less": Operator("less", numbers("{0} < {1}"), np.less),
    "less_equal": Operator("less_equal", numbers("{0} <= {1}"), np.less_equal),
    "greater": Operator("greater", numbers("{0} > {1}"), np.greater),
    "greater_equal": Operator("greater_equal", numbers("{0} >= {1}"), np.greater_equal),
    "isnan": Operator("isnan", floats("isnan({0})"), np.isnan, fused=False),
    "isinf": Operator("isinf", floats("isinf({0})"), np.isinf, fused=False),
    "isfinite": Operator("isfinite", floats("isfinite({0})"), np.isfinite, fused=False),

    "logical_not": Operator("logical_not", bools("!{0}"), np.logical_not, fused=False),
    "logical_and": Operator("logical_and", bools("{0} && {1}"), np.logical_and, fused=False),
    "logical_or": Operator("logical_or", bools("{0} || {1}"), np.logical_or, fused=False),
    "logical_xor": Operator("logical_xor", bools("{0} != {1}"), np.logical_xor, fused=False),
    "bitwise_not": Operator(
        "bitwise_not", integers("~{0}") | bools("!{0}"), np.invert, fused=False),
    "bitwise_and": Operator(
        "bitwise_and", integers("{0} & {1}") | bools("{0} && {1}"), np.bitwise_and, fused=False),
    "bitwise_or": Operator(
        "bitwise_or", integers("{0} | {1}") | bools("{0} || {1}"), np.bitwise_or, fused=False),
    "bitwise_xor": Operator(
        "bitwise_xor", integers("{0} ^ {1}") | bools("{0} != {1}"), np.bitwise_xor, fused=False),
    # A count outside the type's bits shifts everything out, as in NumPy.
    "left_shift": Operator(
        "left_shift", integers("{unsigned}({1}) < {bits} ? {unsigned}({0}) << {1} : 0"),
        np.left_shift, fused=False),
    "right_shift": Operator(
        "right_shift", integers("{0} >> ({unsigned}({1}) < {bits} ? {1} : {bits} - 1)"),
        np.right_shift, fused=False),
}  # fmt: skip


@functools.cache
def by_relax_name() -> dict[str, str]:
    """The keys of OPERATORS."""
    return {row.relax: name for name, row in OPERATORS.items() if row.relax}


def relax_names(chosen: Callable[[Operator | Spelled], object]) -> frozenset[str]:
    return frozenset(row.relax for row in OPERATORS.values() if row.relax and chosen(row))


def having(traits: Trait) -> frozenset[str]:
    """The Relax names of the operators with any of the traits."""
    return relax_names(lambda row: row.traits & traits)
