"""Measures on the GPU: GEMM candidates, whose results it remembers, and whole regions."""
