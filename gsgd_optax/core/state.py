"""A stage's state: its declaration and its layout."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.core.validation import Scalar, ScalarOrSchedule

MEAN_LOG_DECAY = "mean_log_decay"


class Counter(NamedTuple):
    """The number of steps taken, which saturates, and a wrapping one for stochastic rounding."""

    count: jax.Array  # type: ignore[assignment]
    rounding_count: jax.Array | None

    def increment(self) -> "Counter":
        rounding_count = None if self.rounding_count is None else self.rounding_count + 1
        return Counter(optax.safe_increment(self.count), rounding_count)


class StageState(NamedTuple):
    """The state of a stage. `values` has the type of the stage's `state_spec`."""

    counter: Counter
    scalars: dict[str, jax.Array]
    values: Any


@dataclass(frozen=True)
class Buffer:
    """Declares one array for each weight, with the weight's sharding, stored in `state_dtype`.

    Attributes:
        initial: The value $x_0$ of every element.
        is_square: Whether it is real and never negative, which doubles its range in int8.
        where: A function from a weight to whether it has this buffer. By default all do.

    Examples:
        >>> gx.extend.Buffer(0.1, is_square=True).initial
        0.1
    """

    initial: Scalar = 0.0
    is_square: bool = False
    where: Callable[[jax.Array], bool] | None = None


@dataclass(frozen=True)
class LeafArray:
    """Declares one array of any shape for each weight, such as a statistic of each row of $W$.

    Attributes:
        init: A function from the tree of weights to the tree of initial arrays.

    Examples:
        >>> row_sums = gx.extend.LeafArray(lambda tree: jax.tree.map(lambda x: x.sum(1), tree))
        >>> row_sums.init(jnp.ones((2, 3))).shape
        (2,)
    """

    init: Callable[[Tree], Tree]


def evaluate_schedule(value: ScalarOrSchedule, k: jax.Array) -> Scalar:
    """A hyperparameter at step k. Plain numbers stay Python floats, so 1 − γ is formed exactly."""
    if callable(value):
        # JAX divides int32 in float32 even when float64 is on, so k has the default integer type.
        value = value(jnp.asarray(k).astype(int))
        if jnp.ndim(value):
            raise ValueError(f"a schedule must return a scalar, got shape {jnp.shape(value)}")
    if isinstance(value, numbers.Real):
        return float(value)
    return jnp.asarray(trees.cast_to_context_mesh(value))


def compute_log_decay(decay: ScalarOrSchedule, k: jax.Array, dtype: Any) -> jax.Array:
    """log γ_k, which stays finite at γ = 0."""
    one_minus_decay = jnp.asarray(1 - evaluate_schedule(decay, k), dtype)
    return jnp.log1p(-jnp.minimum(one_minus_decay, 1 - jnp.finfo(dtype).epsneg))


class FirstMomentState(NamedTuple):
    r"""The moving average $m$ of the gradient.

    Examples:
        >>> print(optax.tree.get(gx.adam(0.1).init(1.0), "FirstMomentState").mu)
        0.0
    """

    mu: Tree
