"""Weights that lie outside a library: what it asks for, their files, and loading them.

Nothing here needs TVM's compiler.
"""
