"""The choices of stage that several presets share."""

from typing import Any

from gsgd_optax.extend import (
    ScalarOrSchedule,
    Transformation,
    check_decay,
    check_nonnegative,
    check_state_dtype,
)
from gsgd_optax.stages.first_moment import ema_first_moment, nesterov_first_moment
from gsgd_optax.stages.regularization import decoupled_weight_decay


def make_decay_stage(weight_decay: ScalarOrSchedule | None, mask: Any) -> Transformation | None:
    check_nonnegative.optional(weight_decay=weight_decay)
    return None if weight_decay is None else decoupled_weight_decay(weight_decay, mask)


def override_state_dtype(state_dtype: Any, **override: Any) -> Any:
    """The dtype of one buffer: its own argument, such as `mu_dtype`, or else `state_dtype`."""
    ((name, dtype),) = override.items()
    return state_dtype if dtype is None else check_state_dtype(dtype, name)


def make_first_moment_stage(
    b1: Any, nesterov: bool, state_dtype: Any, mu_dtype: Any = None, debias: bool = True
) -> Transformation:
    check_decay(b1=b1)
    make = nesterov_first_moment if nesterov else ema_first_moment
    return make(b1, debias=debias, state_dtype=override_state_dtype(state_dtype, mu_dtype=mu_dtype))
