"""What the rest of the importer asks about collectives."""

from typing import Any

NAMESPACE = "byoc_ccl"
# Set on a collective that stays PyTorch's, to the reason.
LEFT_TO_PYTORCH = "byoc_left_to_pytorch"


def is_on_a_channel(operator: Any) -> bool:
    """Whether it is one of our collectives. Every rank runs it, whatever it reads or gives."""
    is_ours = getattr(operator, "namespace", None) == NAMESPACE
    return is_ours and bool(operator._schema.returns)


def communicates(operator: Any) -> bool:
    """Ranks pair such calls by their order."""
    theirs = ("_c10d_functional", "_c10d_functional_autograd", "_dtensor", "c10d")
    return is_on_a_channel(operator) or getattr(operator, "namespace", None) in theirs
