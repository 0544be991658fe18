"""The spec of a GEMM region."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..errors import Cause, Unsupported
from ..expr.dtypes import DTYPES, FP8
from ..expr.scalars import Epilogue
from ..expr.sizes import ONE, Modes, Size, varies
from ..floor import Demand
from ..problems import FlatTensors, at_sizes
from ..spec import OPTIONAL, Spec

# The same limits stand in common/params.h, gemm/params.h and gemm/thin/params.h.
MAX_MODES = 4
MAX_WEIGHTS = 3
MAX_OPERANDS = 12
_MAX_NORM_VECTORS = 4
THIN_ROWS = 16
# Each block normalises all rows, and beyond this a launch of the norm's own is faster.
NORM_ROWS, _MOST_NORM_BYTES = 8, 49 << 10
_LARGEST_SIZE = 2**31 - 1 - 2**16


@dataclass(frozen=True)
class Matrix:
    """One side of a product. `batch` maps the flat batch index to the matrix's first element.

    That counts from element `start` of the tensor, which lies at a multiple of 16 bytes.
    """

    tensor: int
    k_major: bool
    leading: Size
    batch: Modes
    start: int | None = field(default=None, metadata=OPTIONAL)


@dataclass(frozen=True)
class Operand:
    """A tensor that the epilogue reads. `rows` maps `batch * M + row` to the row's start.

    That counts from `start`, as for a matrix.
    """

    tensor: int
    by_column: bool
    rows: Modes
    start: int | None = field(default=None, metadata=OPTIONAL)


@dataclass(frozen=True)
class Output:
    """A contiguous (batch, M, N) result, from one product or, in a gated GEMM, from two."""

    tensor: int
    n: Size
    weights: tuple[Matrix, ...]
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class Norm:
    """`steps(x / sqrt(mean(x * x) + epsilon))` for each row `x`, less its mean if `centred`.

    The steps' operands are the tensors `vectors`, each as long as a row.
    """

    centred: bool
    epsilon: float
    steps: Epilogue
    vectors: tuple[int, ...]


@dataclass(frozen=True)
class GemmSpec(Spec):
    """`epilogue(a @ weight, ..., operands)` for each output. A `norm` applies to `a` first.

    `equal_sizes` are pairs that the graph takes to be equal, and the entry point checks.
    """

    batch: Size
    m: Size
    k: Size
    a: Matrix
    outputs: tuple[Output, ...]
    epilogue: Epilogue
    equal_sizes: tuple[tuple[Size, Size], ...] = ()
    tf32: bool = False
    norm: Norm | None = field(default=None, metadata=OPTIONAL)

    @property
    def weights(self) -> list[Matrix]:
        return [weight for output in self.outputs for weight in output.weights]

    @property
    def products(self) -> int:
        return len(self.outputs[0].weights)

    @property
    def a_dtype(self) -> str:
        return self.tensors[self.a.tensor].dtype

    @property
    def b_dtype(self) -> str:
        return self.tensors[self.outputs[0].weights[0].tensor].dtype

    @property
    def out_dtype(self) -> str:
        return self.tensors[self.outputs[0].tensor].dtype

    @property
    def element_bytes(self) -> int:
        return DTYPES[self.a_dtype].bytes

    @property
    def out_bytes(self) -> int:
        return DTYPES[self.out_dtype].bytes

    @property
    def exact(self) -> bool:
        """Whether each product takes three in TF32, to keep fp32's accuracy."""
        return self.a_dtype == "float32" and not self.tf32

    @property
    def gathers_rows(self) -> bool:
        """Whether `a` is read through an index."""
        return False

    @property
    def suits_thin(self) -> bool:
        """Whether the kernel for a few rows takes it, at least for small values of an open M."""
        sizes = (self.k, *(output.n for output in self.outputs))
        strides = (matrix.leading for matrix in (self.a, *self.weights))
        return (
            self.element_bytes == 2
            and self.batch == ONE
            and (bool(self.m.symbols) or 0 < self.m.factor <= THIN_ROWS)
            and all(size.factor and not size.symbols for size in sizes)
            and self.a.k_major
            and self.weights[0].k_major
            and all(size.factor % 8 == 0 for size in (self.k, *strides))
        )

    @property
    def norm_bytes(self) -> int:
        """The shared memory of a norm, as gemm/thin/rows.cuh lays it out."""
        if self.norm is None:
            return 0
        k = self.k.factor
        vectors = sum(DTYPES[self.tensors[vector].dtype].bytes for vector in self.norm.vectors)
        return 64 + self.m.factor * (-(-k // 64) * 128 + 16) + k * vectors

    def operand_kinds(self, output: Output) -> list[tuple[str, bool, bool]]:
        """Each operand's dtype, and whether it varies by row and by column."""
        return [
            (self.tensors[o.tensor].dtype, varies(o.rows), o.by_column) for o in output.operands
        ]

    def with_tf32(self) -> "GemmSpec":
        return replace(self, tf32=self.a_dtype == "float32")

    def validate(self) -> None:
        """Raise Unsupported unless some kernel computes this spec."""
        pair = {self.a_dtype, self.b_dtype}
        families = ({"float16"}, {"bfloat16"}, {"float32"}, {"int8", "uint8"}, set(FP8))
        if not any(pair <= family for family in families):
            raise Unsupported(f"no kernel multiplies {self.a_dtype} by {self.b_dtype}", Cause.DTYPE)
        if len({(self.tensors[w.tensor].dtype, w.k_major) for w in self.weights}) > 1:
            raise Unsupported("the right-hand matrices differ in dtype or layout", Cause.DTYPE)
        kinds = {(len(o.weights), *self.operand_kinds(o)) for o in self.outputs}
        if len(kinds) > 1:
            raise Unsupported("the outputs' epilogues read different kinds of operands")
        if len(self.weights) > MAX_WEIGHTS or self.products > 2:
            raise Unsupported("too many matmuls for one kernel")
        # The outputs share one grid of tiles, in which none of them may turn out empty.
        if len(self.outputs) > 1 and any(output.n.symbols for output in self.outputs):
            raise Unsupported("matmuls that share a launch need static widths", Cause.SYMBOLIC_SIZE)
        operands = [operand for output in self.outputs for operand in output.operands]
        if len(operands) > MAX_OPERANDS:
            raise Unsupported(f"an epilogue reads at most {MAX_OPERANDS} tensors")
        maps = [matrix.batch for matrix in (self.a, *self.weights)] + [o.rows for o in operands]
        if max(map(len, maps)) > MAX_MODES:
            raise Unsupported(f"an operand's leading axes need more than {MAX_MODES} strides")
        sizes = (self.batch * self.m, self.k, *(output.n for output in self.outputs))
        if max(size.factor for size in sizes) > _LARGEST_SIZE:
            raise Unsupported("batch * M, N and K must each be below 2^31 - 2^16", Cause.TOO_LARGE)
        if self.norm:
            widths = [DTYPES[self.tensors[vector].dtype].bytes for vector in self.norm.vectors]
            few = not self.m.symbols and self.m.factor <= NORM_ROWS
            if not few or not self.suits_thin or self.norm_bytes > _MOST_NORM_BYTES:
                raise Unsupported("a norm joins only a matmul of a few rows")
            if len(widths) > _MAX_NORM_VECTORS or 1 in widths:
                raise Unsupported(
                    "a norm in front of a matmul reads too many or too narrow vectors"
                )
            if not math.isfinite(self.norm.epsilon):
                raise Unsupported(f"the epsilon of a norm is {self.norm.epsilon}")

    def concrete(self, symbols: Sequence[int] = ()) -> "GemmSpec":
        """The problem at these symbol values, without the norm."""
        spec, tensors = at_sizes(self, symbols), FlatTensors()

        def flat(tensor: int, modes: Modes, inner: int) -> int:
            return tensors.add(spec.tensors[tensor].dtype, modes, inner)

        def matrix(old: Matrix, extent: Size) -> Matrix:
            lines, length = (extent, spec.k) if old.k_major else (spec.k, extent)
            inner = (lines.factor - 1) * old.leading.factor + length.factor
            return replace(old, tensor=flat(old.tensor, old.batch, inner), start=None)

        def operand(old: Operand, n: Size) -> Operand:
            inner = n.factor if old.by_column else 1
            return replace(old, tensor=flat(old.tensor, old.rows, inner), start=None)

        a = matrix(spec.a, spec.m)
        outputs = [
            replace(
                output,
                weights=tuple(matrix(weight, output.n) for weight in output.weights),
                operands=tuple(operand(old, output.n) for old in output.operands),
            )
            for output in spec.outputs
        ]
        rows = spec.batch * spec.m
        outputs = [replace(o, tensor=flat(o.tensor, (), (rows * o.n).factor)) for o in outputs]
        return GemmSpec(
            tuple(tensors), len(tensors), spec.batch, spec.m, spec.k, a, tuple(outputs),
            spec.epilogue, tf32=spec.tf32,
        )  # fmt: skip

    def operations(self) -> int:
        """Of a concrete problem."""
        columns = sum(output.n.factor for output in self.outputs) * self.products
        return 2 * self.batch.factor * self.m.factor * self.k.factor * columns

    def moved_bytes(self) -> int:
        """Of a concrete problem, with each tensor read or written once."""
        return sum(t.shape[0].factor * DTYPES[t.dtype].bytes for t in self.tensors)

    def demand(self, symbols: Sequence[int] = ()) -> Demand:
        operations = self.concrete(symbols).operations()
        return Demand(super().demand(symbols).bytes, operations, self.a_dtype, self.tf32)

    def describe(self) -> str:
        widths = " + ".join(str(output.n) for output in self.outputs)
        batch = f"batch {self.batch}, " if self.batch != Size(1) else ""
        text = f"{self.a_dtype}, {batch}M {self.m}, N {widths}, K {self.k}"
        steps = [step.op.removeprefix("fast_") for step in self.epilogue if step.args]
        if self.norm:
            text += f", behind {'a layer' if self.norm.centred else 'an RMS'} norm"
        return f"{text}; {', '.join(steps)}" if steps else text
