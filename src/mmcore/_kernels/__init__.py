"""Compiled kernels, one module per family and CPU target. Only `_native` imports them."""
