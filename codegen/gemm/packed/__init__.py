"""Matmuls whose weights are expressions of packed tensors."""
