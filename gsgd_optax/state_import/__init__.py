"""Continuing a run from the state of optax, of PyTorch, or of another layout of this package."""

from gsgd_optax.state_import.importer import import_state

__all__ = ["import_state"]
