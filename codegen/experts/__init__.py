"""Grouped matmuls, as in a mixture of experts: the GEMM kernels with a scheduler of their own."""
