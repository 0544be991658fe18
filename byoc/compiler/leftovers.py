"""Why heavy work stays with TVM though no entry turned it down."""

from ..codegen.errors import Cause
from ..codegen.gemm.packed.spec import PackedSpec
from ..codegen.gemm.spec import GemmSpec
from ..codegen.spec import Spec
from ..patterns.conv.reading import CONVOLUTIONS
from ..patterns.graph.nodes import Node
from ..patterns.match import Rejection
from ..patterns.region import Region

_PRODUCTS = (GemmSpec, PackedSpec)
_REASONS = {
    "einsum": "no kernel computes an einsum; write it as a matmul",
    **dict.fromkeys(
        (
            "matmul",
            *CONVOLUTIONS,
            "nn.attention",
            "nn.attention_bias",
            "nn.attention_var_len",
            "nn.layer_norm",
            "nn.rms_norm",
            "nn.group_norm",
            "nn.instance_norm",
        ),
        "no entry matches it",
    ),
}


def _spec(node: Node) -> Spec | None:
    return node.owner.spec if isinstance(node.owner, Region) else None


def loss(node: Node) -> Rejection | None:
    """None for a binding that is no loss to leave."""
    if node.op in ("call_tir", "call_tir_inplace"):
        kernel = node.args[0].value.name_hint
        reason = f"{kernel} is a kernel already, and regions take operators"
        return Rejection(reason, Cause.GIVEN_KERNEL)
    if node.op == "split" and not node.copied and isinstance(_spec(node.args[0]), _PRODUCTS):
        reason = "no epilogue goes on behind a split; use one matmul for each part"
    else:
        reason = _REASONS.get(node.op, "")
    return Rejection(reason, Cause.NOT_TRIED) if reason else None
