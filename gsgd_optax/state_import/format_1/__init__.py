"""The pass that rewrites a source of format 1 in today's layout."""

from gsgd_optax.state_import.format_1.stages import convert_format_1

__all__ = ["convert_format_1"]
