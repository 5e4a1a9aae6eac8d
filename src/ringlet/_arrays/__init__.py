"""Arrays of NumPy, torch, MLX and JAX, and trees of them, as NumPy arrays in host memory."""

from ringlet._arrays.tree import Structure, Tree, flatten, is_tied_to_thread, lone

__all__ = ["Structure", "Tree", "flatten", "is_tied_to_thread", "lone"]
