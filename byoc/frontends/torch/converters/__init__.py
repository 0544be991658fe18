"""Converters from PyTorch's operators to Relax's, keyed by overload."""

from . import attention, collectives, experts, indexing, layers, pointwise, reductions, views  # noqa: F401
from .site import converter_of

__all__ = ["converter_of"]
