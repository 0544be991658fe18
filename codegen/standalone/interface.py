"""The C interface of some regions: its header, and the functions behind it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..cpp import braces
from ..expr.dtypes import numpy_type
from ..expr.sizes import Size
from ..source import HOST_FILE, MARK
from ..spec import Spec, Tensor


@dataclass(frozen=True)
class Operand:
    """What the model calls an argument of a region, and each of its axes."""

    name: str
    axes: Sequence[str] = ()


@dataclass(frozen=True)
class Entry:
    """The arguments from position `first_output` on are written. `operands` go by position."""

    symbol: str
    spec: Spec
    first_output: int
    operands: Mapping[int, Operand] = field(default_factory=dict)


@dataclass(frozen=True)
class _Pointer:
    name: str
    position: int
    role: str
    tensor: Tensor
    label: str
    may_be: int | None = None

    @property
    def declaration(self) -> str:
        return f"{'const ' * (self.role == 'kInput')}void* {self.name}"


def quoted(text: str) -> str:
    """A C string, which is safe in a `//` comment too: one line that ends in its quote."""

    def escaped(character: str) -> str:
        if character in '"\\?':  # two question marks may start a trigraph
            return f"\\{character}"
        if character.isprintable():
            return character
        return "".join(f"\\{byte:03o}" for byte in character.encode(errors="surrogatepass"))

    return f'"{"".join(map(escaped, text))}"'


def _pointers(entry: Entry) -> list[_Pointer]:
    """Inputs, outputs, and spare memory. An argument that no kernel reads is left out."""
    spec, counts, pointers = entry.spec, {"in": 0, "out": 0}, []
    written_over = {
        spec.tensors[output].argument: spec.tensors[source].argument
        for output, source in spec.in_place().items()
        if spec.tensors.count(spec.tensors[source]) == 1  # else it is read as it is written
    }
    for position, tensor in sorted(spec.arguments().items()):
        stem, role = ("in", "kInput") if position < entry.first_output else ("out", "kOutput")
        name = f"{stem}{counts[stem]}"
        counts[stem] += 1
        operand = entry.operands.get(position)
        label = f"{name} ({operand.name})" if operand else name
        pointers.append(_Pointer(name, position, role, tensor, label, written_over.get(position)))
    if size := spec.spare_bytes():
        spare = Tensor("uint8", (Size(size),), spec.argument_count)
        pointers.append(_Pointer("spare", spec.argument_count, "kSpare", spare, "spare"))
    return pointers


def _prototype(prefix: str, entry: Entry, size_stem: str) -> str:
    parameters = [pointer.declaration for pointer in _pointers(entry)]
    parameters += [f"int64_t {size_stem}{n}" for n in range(len(entry.spec.symbol_sources()))]
    listed = ", ".join([*parameters, "int device", "void* stream"])
    return f"byoc_status {prefix}_{entry.symbol}(\n    {listed})"


def _declaration(prefix: str, entry: Entry) -> str:
    spec, pointers = entry.spec, _pointers(entry)
    names = {pointer.position: pointer.name for pointer in pointers}
    rows = {}
    for pointer in pointers:
        row = f"{pointer.tensor.dtype}[{', '.join(map(str, pointer.tensor.shape))}]"
        if operand := entry.operands.get(pointer.position):
            row += f" {quoted(operand.name)}"
        if pointer.may_be is not None:
            row += f", which may be {names[pointer.may_be]} itself"
        rows[pointer.name] = row + ", or NULL, which may be slower" * (pointer.role == "kSpare")
    for number, (position, axis, divisor) in enumerate(spec.symbol_sources()):
        row = f"axis {axis} of {names[position]}"
        if (operand := entry.operands.get(position)) and operand.axes:
            row += f", {quoted(operand.axes[axis])}"
        rows[f"s{number}"] = row + f", over {divisor}" * (divisor != 1)
    lines = [f"// {quoted(spec.describe())}", *(f"//   {k:<6} {row}" for k, row in rows.items())]
    if spec.workspaces():
        lines.append("// It allocates a workspace, and frees it, in the order of the stream.")
    lines.append(f"BYOC_API {_prototype(prefix, entry, 's')};")
    if size := spec.spare_bytes():
        lines.append(f"#define {prefix}_{entry.symbol}_SPARE_BYTES {size}")
    return "\n".join([*lines, ""])


def header(prefix: str, target: str, entries: Sequence[Entry]) -> str:
    declarations = "\n".join(_declaration(prefix, entry) for entry in entries)
    return f"""\
// {MARK} for {target}.
//
// Each function puts its work in `stream`, a CUstream or cudaStream_t of the card numbered
// `device`, and returns without waiting. Any thread may call it. A tensor is row-major and
// contiguous, lies on that card, and starts at a multiple of 16 bytes. An output shares no memory
// with another tensor, except as stated. s0, s1... are the sizes that the model leaves open.
#ifndef BYOC_KERNELS_OF_{prefix}
#define BYOC_KERNELS_OF_{prefix}

#include "byoc/interface.h"

#ifdef __cplusplus
extern "C" {{
#endif

// The BYOC_INTERFACE_VERSION that the library was built with.
BYOC_API int {prefix}_interface_version(void);

// Why this thread's last failed call failed. The text lasts until its next one fails.
BYOC_API const char* {prefix}_last_error(void);

{declarations}
#ifdef __cplusplus
}}
#endif

#endif
"""


def _definition(prefix: str, entry: Entry) -> str:
    def argument(pointer: _Pointer) -> str:
        width = numpy_type(pointer.tensor.dtype).itemsize
        role = f"byoc::Argument::{pointer.role}"
        fields = [pointer.position, role, quoted(pointer.label), pointer.name, width]
        last = [] if pointer.may_be is None else [pointer.may_be]
        return f"      {braces([*fields, braces(pointer.tensor.shape), *last])},"

    numbers = range(len(entry.spec.symbol_sources()))
    lines = [
        f"{_prototype(prefix, entry, 'size')} {{",
        *(f"  const double s{number} = size{number};" for number in numbers),
        f'  return byoc::run_region(run_{entry.symbol}, byoc::Call("{entry.symbol}", {{',
        *map(argument, _pointers(entry)),
        f"  }}, {braces(f'size{number}' for number in numbers)}, device, stream));",
        "}\n",
    ]
    return "\n".join(lines)


def implementation(prefix: str, header_file: str, entries: Sequence[Entry]) -> str:
    """It runs the very code that TVM's entry points do."""
    definitions = "\n".join(_definition(prefix, entry) for entry in entries)
    return f"""\
// {MARK}.
#include "{header_file}"

#define BYOC_WITHOUT_TVM
#include "{HOST_FILE}"

int {prefix}_interface_version(void) {{ return BYOC_INTERFACE_VERSION; }}

const char* {prefix}_last_error(void) {{ return byoc::last_error.c_str(); }}

{definitions}"""
