"""From Relax's elementwise operators to the steps of an epilogue."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from ...codegen.errors import Cause, Unsupported
from ...codegen.expr.dtypes import DTYPES
from ...codegen.expr.fast_forms import with_fast_forms
from ...codegen.expr.operators import OPERATORS, by_relax_name, relax_names
from ...codegen.expr.scalars import Epilogue, EpilogueBuilder, convert, with_roundings
from ...codegen.expr.sizes import Layout, product
from ..region import known_dtype, known_shape
from .nodes import Node
from .views import RESHAPES, chain_within, layout_of

ELEMENTWISE = relax_names(lambda row: row.fused) | RESHAPES | {"astype"}
OF_FLOATS = relax_names(lambda row: row.takes("float"))

Placement = Callable[[Layout], Layout]


def data_args(node: Node) -> Sequence[Node]:
    return node.args[:1] if node.op in RESHAPES else node.args


def attributes(node: Node) -> list[float]:
    names = OPERATORS[by_relax_name()[node.op]].attributes
    return [float(getattr(node.attrs, name)) for name in names]


def computed(node: Node, *operands: Any) -> Any:
    """What a node of the scalar language gives for these floats, before it rounds to its type."""
    with np.errstate(all="ignore"):
        return OPERATORS[by_relax_name()[node.op]].numpy(*operands, *attributes(node))


def check_step(node: Node, source: Node) -> None:
    """Raise Unsupported unless `node` maps each element of `source` to one of its own."""
    if node.op not in ELEMENTWISE:
        raise Unsupported(f"{node.op} is not elementwise")
    if product(known_shape(node)) != product(known_shape(source)):
        raise Unsupported(f"{node.name} is larger than the product", Cause.ENLARGES)
    if node.op == "reshape" and node.args[1].op != "literal":
        raise Unsupported(f"the shape of {node.name} is computed at run time", Cause.RUN_TIME_VALUE)
    known_dtype(node)


class _Lowering(EpilogueBuilder):
    def __init__(self, inside: Container[Node], read: Callable[[Node, Layout], int]) -> None:
        super().__init__()
        self._inside = inside
        self._read = read

    def argument(self, node: Node, user: Node, over_result: Placement = lambda same: same) -> int:
        """A value that does not depend on the product. `over_result` starts from `user`'s shape."""
        if node.op == "literal":
            if (value := node.scalar()) is None:
                raise Unsupported(
                    f"an argument of {user.name} is known only at run time", Cause.RUN_TIME_VALUE
                )
            # Not the user's own type, which for a comparison is bool.
            beside = next((arg for arg in user.args if arg.op != "literal"), user)
            return self._typed_constant(value, known_dtype(beside))
        chain = chain_within(node, self._inside)
        base, dtype = chain[-1], known_dtype(chain[-1])
        casts = [known_dtype(link) for link in reversed(chain[:-1]) if link.op == "astype"]
        if (value := base.scalar()) is not None:
            for dtype in casts:
                value = convert(value, dtype).item()
            return self.constant(value, dtype)

        def placed(layout: Layout) -> Layout:
            return over_result(layout_of(chain, layout).broadcast(known_shape(user)))

        if base in self._inside:
            check_step(base, base)
            step = self.operator(base, [self.argument(arg, base, placed) for arg in base.args])
        else:
            layout = placed(Layout.contiguous(known_shape(base)))
            step = self.add("operand", dtype, value=self._read(base, layout))
        for dtype in casts:
            step = self._cast(step, dtype)
        return step

    def _typed_constant(self, value: float, dtype: str) -> int:
        if DTYPES[dtype].computes_as == "int":
            limits: np.iinfo = np.iinfo(dtype)
            if not limits.min <= value <= limits.max:
                raise Unsupported(f"{value} does not fit in {dtype}")
        with np.errstate(over="ignore"):
            return self.constant(convert(value, dtype).item(), dtype)

    def _cast(self, step: int, dtype: str) -> int:
        return step if self.steps[step].dtype == dtype else self.add("cast", dtype, step)

    def epilogue(self, result: int) -> Epilogue:
        return with_roundings(with_fast_forms(self.finish(result)))

    def operator(self, node: Node, args: list[int]) -> int:
        dtype, x = known_dtype(node), args[0]
        if node.op in RESHAPES:
            return x
        if node.op == "astype":
            return self._cast(x, dtype)
        name = by_relax_name()[node.op]
        kind = DTYPES[self.steps[args[-1]].dtype].computes_as
        if not OPERATORS[name].takes(kind):
            raise Unsupported(f"no epilogue computes {node.op} of {kind} values")
        settings = (self.constant(value, "float32") for value in attributes(node))
        return self.apply(name, dtype, *args, *settings)


def lower_epilogue(
    products: Sequence[Node],
    steps: Sequence[Node],
    inside: Container[Node],
    read: Callable[[Node, Layout], int],
    factor: Node | None = None,
    offset: Node | None = None,
    *,
    biases: Sequence[int] = (),
) -> Epilogue:
    """`steps` follow the products in order, and end in the result.

    `read` numbers each tensor that they take from outside, given its layout over the result.
    The first product's own operator may end in a `factor` and an `offset`, as a norm does.
    `biases` number an operand of its own type for each product, which is added first.
    """
    lowering = _Lowering(inside, read)
    first = products[0]
    ends = [(op, arg) for op, arg in (("multiply", factor), ("add", offset)) if arg is not None]
    # The operator rounds to its type once, behind its last step.
    types = [*["float32"] * len(ends), known_dtype(first)]
    numbers = {
        node: lowering.add(
            "product", types[0] if node is first else known_dtype(node), value=number
        )
        for number, node in enumerate(products)
    }
    for (op, operand), dtype in zip(ends, types[1:], strict=True):
        numbers[first] = lowering.add(op, dtype, numbers[first], lowering.argument(operand, first))
    for node, number in zip(products, biases, strict=False):
        bias = lowering.add("operand", known_dtype(node), value=number)
        numbers[node] = lowering.apply("add", known_dtype(node), numbers[node], bias)
    for node in steps:
        check_step(node, products[0])
        args = [numbers[a] if a in numbers else lowering.argument(a, node) for a in data_args(node)]
        numbers[node] = lowering.operator(node, args)
    return lowering.epilogue(numbers[[*products, *steps][-1]])


def lower_prologue(
    node: Node, inside: Container[Node], read: Callable[[Node, Layout], int]
) -> Epilogue:
    """The steps that give `node` from the tensors in front of the region."""
    lowering = _Lowering(inside, read)
    return lowering.epilogue(lowering.argument(node, node))
