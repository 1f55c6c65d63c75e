"""The public API for writing a stage. The built-in stages use nothing else from the core.

The modules `trees`, `tree_math`, `sharding` and `validation` hold the helpers for leaves, norms,
shardings and argument checks.
"""

from gsgd_optax.core import sharding, tree_math, trees, validation
from gsgd_optax.core.composition import make_preset
from gsgd_optax.core.sharding import require_whole_arrays
from gsgd_optax.core.stage import StackableStage, Transformation, make_stage, make_stateless_stage
from gsgd_optax.core.state import (
    Buffer,
    FirstMomentState,
    LeafArray,
    StateAccessor,
    evaluate_schedule,
)
from gsgd_optax.core.trees import Path, Tree
from gsgd_optax.core.update_context import UpdateContext
from gsgd_optax.core.validation import (
    Range,
    Scalar,
    ScalarOrSchedule,
    check_count,
    check_decay,
    check_fraction,
    check_nonnegative,
    check_positive,
    injectable,
    is_zero,
)
from gsgd_optax.matrix.stack_layout import StackLayout
from gsgd_optax.matrix.stage import MatrixStage, make_layout_stage, make_matrix_stage
from gsgd_optax.precision.master_weights import master_weights
from gsgd_optax.precision.storage import check_state_dtype, is_compact, unpack

__all__ = [
    "Buffer",
    "FirstMomentState",
    "LeafArray",
    "MatrixStage",
    "Path",
    "Range",
    "Scalar",
    "ScalarOrSchedule",
    "StackLayout",
    "StackableStage",
    "StateAccessor",
    "Transformation",
    "Tree",
    "UpdateContext",
    "check_count",
    "check_decay",
    "check_fraction",
    "check_nonnegative",
    "check_positive",
    "check_state_dtype",
    "evaluate_schedule",
    "injectable",
    "is_compact",
    "is_zero",
    "make_layout_stage",
    "make_matrix_stage",
    "make_preset",
    "make_stage",
    "make_stateless_stage",
    "master_weights",
    "require_whole_arrays",
    "sharding",
    "tree_math",
    "trees",
    "unpack",
    "validation",
]
