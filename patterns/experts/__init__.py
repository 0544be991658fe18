"""Finds grouped matmuls, as in a mixture of experts."""
