"""The public API for writing a stage or a policy. The built-in ones import nothing else."""

from gsgd_optax.builders.accessor import StateAccessor
from gsgd_optax.builders.preset import make_preset
from gsgd_optax.builders.stage import StackableStage, make_stage, make_stateless_stage
from gsgd_optax.core.sharding import (
    match_sharding,
    require_whole_arrays,
    with_auto_axes,
    zeros_like,
)
from gsgd_optax.core.state import Buffer, FirstMomentState, LeafArray, evaluate_schedule
from gsgd_optax.core.tree_math import (
    AxisName,
    average_over_replicas,
    compute_max_norm,
    compute_norm,
    divide_safely,
    dot,
    normalize_tree,
    select,
    sum_tree,
)
from gsgd_optax.core.trees import (
    Path,
    Tree,
    abs_sq,
    cast_constant,
    format_path,
    get_weights,
    index_by_path,
    is_float,
    look_up_prefix,
    map_leaves,
    strip_metadata,
)
from gsgd_optax.core.update_context import Step, UpdateContext
from gsgd_optax.core.validation import (
    Range,
    Scalar,
    ScalarOrSchedule,
    Transformation,
    as_optimizer,
    check_count,
    check_decay,
    check_fraction,
    check_nonnegative,
    check_positive,
    check_signature,
    injectable,
    is_zero,
)
from gsgd_optax.matrix.mesh_layout import call_rounded
from gsgd_optax.matrix.param_role import MATRIX_KINDS
from gsgd_optax.matrix.roles import ParamRole, infer_roles
from gsgd_optax.matrix.stack_layout import StackLayout
from gsgd_optax.matrix.stage import MatrixStage, make_layout_stage, make_matrix_stage
from gsgd_optax.precision.master_weights import master_weights
from gsgd_optax.precision.storage import check_state_dtype, is_compact, unpack

__all__ = [
    "MATRIX_KINDS",
    "AxisName",
    "Buffer",
    "FirstMomentState",
    "LeafArray",
    "MatrixStage",
    "ParamRole",
    "Path",
    "Range",
    "Scalar",
    "ScalarOrSchedule",
    "StackLayout",
    "StackableStage",
    "StateAccessor",
    "Step",
    "Transformation",
    "Tree",
    "UpdateContext",
    "abs_sq",
    "as_optimizer",
    "average_over_replicas",
    "call_rounded",
    "cast_constant",
    "check_count",
    "check_decay",
    "check_fraction",
    "check_nonnegative",
    "check_positive",
    "check_signature",
    "check_state_dtype",
    "compute_max_norm",
    "compute_norm",
    "divide_safely",
    "dot",
    "evaluate_schedule",
    "format_path",
    "get_weights",
    "index_by_path",
    "infer_roles",
    "injectable",
    "is_compact",
    "is_float",
    "is_zero",
    "look_up_prefix",
    "make_layout_stage",
    "make_matrix_stage",
    "make_preset",
    "make_stage",
    "make_stateless_stage",
    "map_leaves",
    "master_weights",
    "match_sharding",
    "normalize_tree",
    "require_whole_arrays",
    "select",
    "strip_metadata",
    "sum_tree",
    "unpack",
    "with_auto_axes",
    "zeros_like",
]
