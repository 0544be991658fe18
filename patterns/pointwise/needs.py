"""Which bindings need a kernel at each call, once the regions behind them are chosen."""

import tvm

from ...codegen.expr.sizes import ONE, product
from ...codegen.pointwise.spec import PointwiseSpec
from ..graph.nodes import Graph, Node
from ..graph.views import VIEWS
from ..region import Region, readers

_NO_OPERATORS = ("call", "ccl.", "invoke", "match_cast", "memory.", "scope")
_LARGEST_WORK_ON_WEIGHTS = 8 << 20
LARGEST_FOLDED_FILL = 1024  # a larger `zeros` or `arange` costs less to compute than to store
_WITH_WEIGHTS = ("matmul", "nn.conv")


def _is_large_fill(node: Node) -> bool:
    counts = (product(n.shape or ()).factor for n in node.leaves())
    return product(node.shape or ()).factor > LARGEST_FOLDED_FILL and max(counts, default=1) == 1


class Needs:
    def __init__(self, graph: Graph) -> None:
        # What is folded when the library is built, and what reads only parameters besides.
        self.constant: set[Node] = set()
        self._of_parameters: set[Node] = set()
        self._work_on_weights: set[Node] = set()
        for node in graph.nodes:
            is_operator = node.owner is None and not node.op.startswith(_NO_OPERATORS)
            if any(size.symbols for size in node.shape or ()):
                continue
            leaves = [n for n in node.leaves() if n.op != "constant" and n not in self.constant]
            is_known = all(leaf.op == "literal" and leaf.size is None for leaf in leaves)
            if is_operator and is_known and not _is_large_fill(node):
                self.constant.add(node)
            # A call may be of a region from an earlier partition, whose choices must stand.
            elif (is_operator or node.op == "call") and all(
                leaf.op in ("input", "literal") or leaf in self._of_parameters for leaf in leaves
            ):
                self._of_parameters.add(node)

    @staticmethod
    def of(graph: Graph) -> "Needs":
        if "needs" not in graph.memo:
            graph.memo["needs"] = Needs(graph)
        return graph.memo["needs"]

    def _is_weight_of(self, node: Node, user: Node, region: Region | None) -> bool:
        if region is None or isinstance(region.spec, PointwiseSpec):
            return user in self._work_on_weights or user.op == "call"
        if sum(size != ONE for size in node.shape or ()) == 1 < len(region.outputs[-1].shape or ()):
            return True
        while user.op in VIEWS and user.users:
            node, user = user, user.users[0]
        return user.op.startswith(_WITH_WEIGHTS) and node is not user.args[0]

    def is_work_on_weights(self, node: Node) -> bool:
        """TVM's kernels for such small work share one launch."""
        if node not in self._of_parameters or node.escapes or node.shape is None or not node.dtype:
            return False
        size = product(node.shape).factor * tvm.DataType(node.dtype).itemsize
        uses = (self._is_weight_of(node, *reader) for reader in readers(node))
        if size <= _LARGEST_WORK_ON_WEIGHTS and all(uses):
            self._work_on_weights.add(node)
        return node in self._work_on_weights
