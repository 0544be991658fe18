"""What a built library says of itself: its format, target, parameters and table of weights."""

import ast
import json
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ..codegen.errors import ByocError
from ..weights.table import Entry, Step, Table

# A library for one architecture, without a table of weights, is written as 1.
FORMAT_VERSION = 2
FUNCTION = "byoc_signature"
# The two halves of a function that has weights.
TRANSFORM_SUFFIX, PREPARED_SUFFIX = "_transform_params", "_prepared"
_NAME = re.compile(r"\b(?!\d+\b)\w+\b(?!\()")
_SPELLINGS = {
    "Add": "({} + {})", "Sub": "({} - {})", "Mul": "{}*{}", "FloorDiv": "({} // ({}))",
    "FloorMod": "({} % ({}))", "Min": "min({}, {})", "Max": "max({}, {})",
}  # fmt: skip
_OPERATORS: dict[Any, Callable[[int, int], int]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, "min": min, "max": max,
}  # fmt: skip


@dataclass(frozen=True)
class Parameter:
    """A size is a number, or the text of a symbolic one. What is not known is None."""

    name: str
    dtype: str | None
    shape: list[int | str] | None


@dataclass(frozen=True)
class Signature:
    target: str
    functions: dict[str, list[Parameter]]
    tables: dict[str, Table]

    def table(self, function: str) -> Table:
        """A Relax module's weights are its parameters behind `num_input`, under their names."""
        if function in self.tables:
            return self.tables[function]
        names = (function, function + TRANSFORM_SUFFIX, function + PREPARED_SUFFIX)
        if not all(name in self.functions for name in names):
            raise ByocError(
                f"{function} takes no weights from a file; build the model with --weights, or "
                "give a Relax function the attribute num_input"
            )
        whole, weights, prepared = (self.functions[name] for name in names)
        if len({weight.name for weight in weights}) < len(weights):
            raise ByocError(f"two weights of {function} have one name, so no file can hold both")
        count = len(prepared) - (len(whole) - len(weights))
        step = Step(names[1], list(range(len(weights))), list(range(count)))
        return Table([Entry([w.name], w.dtype, w.shape) for w in weights], steps=[step])


def symbols_in(size: int | str) -> list[str]:
    """A name is one symbol whatever characters it has, unless it reads as an expression."""
    if isinstance(size, int):
        return []
    return _NAME.findall(size) if re.search(r"[*(]", size) else [size]


def check_size_names(given: Iterable[str], names: Iterable[str]) -> None:
    known = list(dict.fromkeys(names))
    for name in given:
        if name not in known:
            others = f"there are {', '.join(known)}" if known else "all sizes are fixed"
            raise ByocError(f"there is no symbolic size {name}; {others}")


def size_value(size: int | str, sizes: Mapping[str, int]) -> int:
    """`sizes` has the values of symbols, or of whole expressions."""

    def value(tree: Any) -> int:
        match tree:
            case ast.Constant(int(number)):
                return number
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(a, op, b):
                return _OPERATORS[type(op)](value(a), value(b))
            case ast.Call(ast.Name(name), [a, b]):
                return _OPERATORS[name](value(a), value(b))
        raise KeyError(tree)

    if isinstance(size, int) or size in sizes:
        return size if isinstance(size, int) else sizes[size]
    for name in symbols_in(size):
        if name not in sizes:
            raise ByocError(f"the model has a symbolic size; add --size {name}=N")
    try:
        return value(ast.parse(_NAME.sub(lambda name: str(sizes[name[0]]), size), mode="eval").body)
    except (KeyError, SyntaxError, ZeroDivisionError):
        raise ByocError(f"cannot work out the size {size}; give its tensor with --input") from None


def spelled(size: Any) -> int | str:
    """A size of TVM's as a number, or as text."""
    from tvm import ir

    if isinstance(size, ir.prim.IntImm):
        return size.value
    if spelling := _SPELLINGS.get(type(size).__name__):
        return spelling.format(spelled(size.a), spelled(size.b))
    return str(size.name) if isinstance(size, ir.Var) else size.script().splitlines()[-1]


def parameters_of(function: Any) -> list[Parameter]:
    from tvm import relax

    def parameter(var: Any) -> Parameter:
        dtype, shape = (
            (var.ty.dtype, var.ty.shape) if isinstance(var.ty, relax.TensorType) else (None, None)
        )
        sizes = list(map(spelled, shape.values)) if isinstance(shape, relax.ShapeExpr) else None
        return Parameter(str(var.name), None if dtype is None else str(dtype.dtype), sizes)

    return list(map(parameter, function.params))


def with_signature(mod: Any, target: str) -> Any:
    """A copy of `mod` with a function that returns the signature as JSON."""
    from tvm import ir, relax

    if FUNCTION in mod:
        raise ByocError(f"rename the function {FUNCTION}: a library has its own of that name")

    functions = {
        str(var.name_hint): function
        for var, function in mod.functions_items()
        if isinstance(function, relax.Function) and "Codegen" not in function.attrs
    }
    parameters = {name: list(map(vars, parameters_of(f))) for name, f in functions.items()}
    version = FORMAT_VERSION if "," in target else 1
    content: dict[str, Any] = {"version": version, "target": target, "functions": parameters}
    if tables := {name: asdict(table) for name, f in functions.items() if (table := Table.of(f))}:
        content |= {"version": FORMAT_VERSION, "tables": tables}
    text = json.dumps(content)
    builder = relax.BlockBuilder(mod.clone())
    with builder.function(FUNCTION, []):
        builder.emit_func_output(builder.emit(ir.StringImm(text)))
    return builder.get()


def read_signature(vm: Any) -> Signature:
    """The signature of the library that a Relax virtual machine runs."""
    try:
        content = json.loads(str(vm[FUNCTION]()))
    except AttributeError:
        raise ByocError("the library was not built by byoc") from None
    if content["version"] > FORMAT_VERSION:
        raise ByocError(f"the library has format {content['version']}; update tvm-byoc to run it")
    functions = {f: [Parameter(**p) for p in ps] for f, ps in content["functions"].items()}
    tables = {f: Table.from_json(table) for f, table in content.get("tables", {}).items()}
    return Signature(content["target"], functions, tables)
