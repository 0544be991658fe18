"""Small passes that keep a module's values, and bring it into the forms that regions take."""

from collections.abc import Collection

from tvm import IRModule

from ..patterns.conv.reading import CONVOLUTIONS
from . import (
    attention,
    batch_norm,
    decodes,
    experts,
    key_bounds,
    layout,
    long_rows,
    norms,
    padding,
    routing,
    simplify,
    small_products,
    subpixel,
)
from .bodies import shared_graphs

# Each with the operators whose regions gain from it.
_PASSES = (
    (attention, {"nn.softmax", "nn.attention", "nn.attention_bias"}),
    (key_bounds, {"nn.softmax", "nn.attention_bias"}),
    (norms, {"nn.layer_norm", "nn.rms_norm"}),
    (decodes, {"matmul"}),
    (batch_norm, {"matmul", *CONVOLUTIONS}),
    (routing, {"argsort"}),
    (experts, {"matmul"}),
    (small_products, {"sum"}),
)


@shared_graphs()
def rewrite(mod: IRModule, wanted: Collection[str] | None = None) -> IRModule:
    """With `wanted`, only as far as regions of those operators gain."""
    mod = simplified = simplify.rewrite(mod)
    for step, operators in _PASSES:
        if wanted is None or not operators.isdisjoint(wanted):
            mod = step.rewrite(mod)
    taken = [name for name in CONVOLUTIONS if wanted is None or name in wanted]
    for step in (padding, subpixel, layout):
        mod = step.rewrite(mod, taken)
    # How a norm's rows are cut depends on its layout.
    if wanted is None or not long_rows.OPERATORS.keys().isdisjoint(wanted):
        mod = long_rows.rewrite(mod)
    # The passes put views of their own next to the ones that were there.
    return mod if mod.same_as(simplified) else simplify.rewrite(mod)
