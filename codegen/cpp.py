"""Pieces of C++ text that the emitters share."""

from collections.abc import Iterable, Sequence

from .expr.dtypes import DTYPES
from .expr.scalars import Epilogue, cuda_statements
from .expr.sizes import Modes
from .source import DeviceCode

# As the names of CuTe's MMA atoms have them.
MMA_NAMES = {
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "TF32",
    "float8_e4m3fn": "E4M3",
    "float8_e5m2": "E5M2",
    "int8": "S8",
    "uint8": "U8",
}
_INPUT_KINDS = {
    (False, False): "Uniform",
    (True, False): "PerRow",
    (False, True): "PerColumn",
    (True, True): "PerElement",
}


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(_text, items)) + "}"


def fields(**values: object) -> str:
    return braces(f".{name} = {_text(value)}" for name, value in values.items())


def constants(kind: str, **values: object) -> str:
    return (
        f"static constexpr {kind} "
        + ", ".join(f"{k} = {_text(v)}" for k, v in values.items())
        + ";"
    )


def struct(name: str, lines: Iterable[str]) -> str:
    return f"struct {name} {{\n" + "".join(f"  {line}\n" for line in lines) + "};\n"


def strided(tensor: int, modes: Modes, *leading: object) -> str:
    """A `byoc::Strided`."""
    pairs = braces(braces([mode.extent, mode.stride]) for mode in reversed(modes))
    return braces([f"t{tensor}", pairs, *leading])


def epilogue_members(
    epilogue: Epilogue, product_type: str, kinds: Sequence[tuple[str, bool, bool]]
) -> list[str]:
    """`Out`, `Inputs` and `apply`. A kind is a dtype, and whether it varies by row and column."""
    inputs = (f"byoc::{_INPUT_KINDS[row, column]}<{DTYPES[t].cuda}>" for t, row, column in kinds)
    parameters = [f"const {product_type}* product"]
    parameters += [f"{DTYPES[dtype].cuda} x{number}" for number, (dtype, _, _) in enumerate(kinds)]
    out = DTYPES[epilogue[-1].dtype]
    return [
        f"using Out = {out.cuda};",
        f"using Inputs = byoc::InputList<{', '.join(inputs)}>;",
        f"BYOC_DEVICE static {out.computes_as} apply({', '.join(parameters)}) {{",
        *(f"  {statement}" for statement in cuda_statements(epilogue)),
        "}",
    ]


def plain_kernel(name: str, source: str, arch: str, shared_bytes: int = 0) -> DeviceCode:
    """A kernel that host/plain_launch.h launches."""
    shared = f", {shared_bytes}" * bool(shared_bytes)
    declaration = f'byoc::PlainKernel {name}("{name}", {name}_image, "{arch}"{shared});'
    return DeviceCode(name, source, declaration, (name,))
