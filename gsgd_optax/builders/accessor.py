"""Reading and writing a stage's state during one step."""

import numbers
import zlib
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gsgd_optax.core import sharding, trees
from gsgd_optax.core.state import (
    MEAN_LOG_DECAY,
    Buffer,
    LeafArray,
    StageState,
    compute_log_decay,
    evaluate_schedule,
)
from gsgd_optax.core.trees import Tree
from gsgd_optax.core.update_context import UpdateContext
from gsgd_optax.core.validation import Scalar, ScalarOrSchedule
from gsgd_optax.precision import rounding, storage


class _UnsetValue:
    """The content of a deferred field until it is set. Flattening it raises."""

    def __init__(self, stage_name: str) -> None:
        self.stage_name = stage_name

    def raise_error(self, *_: Any) -> NoReturn:
        raise ValueError(
            f"The state of {self.stage_name} was read or copied before lr_schedule completed it. "
            "End the stages with gx.lr_schedule(...), and wrap the whole chain, not one stage."
        )


jax.tree_util.register_pytree_node(_UnsetValue, _UnsetValue.raise_error, _UnsetValue.raise_error)


class StateAccessor:
    r"""Reads and writes one stage's state during one step. `state[name]` is the old value.

    Every write rounds to `state_dtype`, keeps the field's dtype and sharding, leaves skipped
    weights unchanged, and returns the value as it was stored.

    Attributes:
        count: $k$, the number of steps before this one.
        dtype: The real dtype of the arithmetic.
        values: The incoming state, with the type of `state_spec`.
        bias_correction: $1 - \prod_{i \le k} \gamma_i$ for the stage's `debias_decay`, else 1.

    Examples:
        >>> def update(context, state):
        ...     return context.write(m=state.update_average("mu", 0.75, context.g))
        >>> spec = gx.extend.FirstMomentState(mu=gx.extend.Buffer())
        >>> opt = optax.chain(gx.extend.make_stage("average", update, spec), gx.lr_schedule(1.0))
        >>> print(opt.update(4.0, opt.init(0.0))[0])
        -1.0
    """

    def __init__(
        self, state: StageState, spec: Any, context: UpdateContext, debias_decay: Any
    ) -> None:
        self.count, self.values = state.counter.count, state.values
        self.dtype = trees.get_scalar_dtype(context.g)
        self._counter, self._context = state.counter, context
        self._fields, self._scalars = state.values._asdict(), dict(state.scalars)
        self._specs = spec._asdict()
        self._containers = dict.fromkeys(self._fields, self._fields)
        self._containers |= dict.fromkeys(self._scalars, self._scalars)
        for name, group in spec._asdict().items():
            if isinstance(group, dict):
                self._fields[name] = dict(self._fields[name])
                self._containers |= dict.fromkeys(group, self._fields[name])
                self._specs |= group
        self._old = {name: container[name] for name, container in self._containers.items()}
        self.bias_correction = 1.0 if debias_decay is None else self._update_bias(debias_decay)

    def __getitem__(self, name: str) -> Tree:
        return self._load(name, self._old[name])

    def get_value(self, name: str) -> Tree:
        """A field with the writes of this step so far."""
        return self._load(name, self._containers[name][name])

    def make_key(self, seed: int = 0) -> jax.Array:
        """A random key for this stage and step, which is the same on all replicas."""
        key = jax.random.fold_in(jax.random.key(seed), self.count)
        return jax.random.fold_in(key, zlib.crc32(self._context.stage_name.encode()))

    def cast_scalar(self, value: Scalar) -> Scalar:
        """`value` in the dtype of the arithmetic. A Python float stays one."""
        return value if isinstance(value, float) else trees.cast(value, self.dtype)

    def get_hyperparameter(self, value: ScalarOrSchedule, *, next_step: bool = False) -> Scalar:
        """A number, a traced scalar or a schedule at this step, or at the next."""
        return self.get_decay(value, next_step=next_step)[0]

    def get_decay(
        self, value: ScalarOrSchedule, *, next_step: bool = False
    ) -> tuple[Scalar, Scalar]:
        """γ and 1 − γ, with the difference taken before any cast."""
        decay = evaluate_schedule(
            value, optax.safe_increment(self.count) if next_step else self.count
        )
        return self.cast_scalar(decay), self.cast_scalar(1 - decay)

    def set_value(self, name: str, value: Tree) -> Tree:
        """Store any field for the next step."""
        return self._store(name, value, None)

    def update_value(self, name: str, rule: Callable[..., jax.Array], *others: Tree) -> Tree:
        """`x ← rule(x, *others)` at every leaf of a buffer."""
        return self.set_value(name, trees.map_leaves(rule, self[name], *others))

    def accumulate(
        self,
        name: str,
        decay: Scalar,
        sample: Tree,
        term: Callable[[jax.Array], jax.Array] = lambda x: x,
        combine: Callable[[jax.Array, jax.Array], jax.Array] = jnp.add,
    ) -> Tree:
        """x ← combine(decay·x, term(sample)) at every leaf.

        `combine` is a sum or a maximum, and `|term(s)|` must not fall as `|s|` grows. The largest
        `|s|` then bounds the result, so int8 state is read and written in one pass.
        """

        def update_leaf(x: jax.Array, s: jax.Array) -> jax.Array:
            return combine(decay * x, term(s))

        def update_bound(bound: jax.Array, max_sample: jax.Array) -> jax.Array:
            return combine(abs(decay) * bound, jnp.abs(term(max_sample)))

        value = trees.map_leaves(update_leaf, self[name], sample)
        return self._store(name, value, storage.BoundRule(update_bound, sample))

    def update_average(
        self,
        name: str,
        decay: ScalarOrSchedule,
        sample: Tree,
        term: Callable[[jax.Array], jax.Array] = lambda x: x,
    ) -> Tree:
        """x ← γ·x + (1 − γ)·term(sample), with `term` as in `accumulate`."""
        gamma, one_minus_decay = self.get_decay(decay)
        return self.accumulate(name, gamma, sample, lambda s: one_minus_decay * term(s))

    def update_every(self, interval: Any, update: Callable[[], Any]) -> None:
        """Run `update()`, which writes to this state, only if `interval` divides `count`."""
        names = [name for name in self._old if not isinstance(self._specs.get(name), dict)]

        def get_fields() -> list[Tree]:
            return [self._containers[name][name] for name in names]

        def run_update() -> list[Tree]:
            update()
            return get_fields()

        old_fields = get_fields()
        fields = jax.lax.cond(self.count % interval == 0, run_update, lambda: old_fields)
        for name, field in zip(names, fields, strict=True):
            self._containers[name][name] = field

    def debias(self, average: Tree) -> Tree:
        """`average` divided by `bias_correction`."""
        is_identity = isinstance(self.bias_correction, float)
        return average if is_identity else trees.divide(average, self.bias_correction)

    def defer(self, name: str) -> None:
        """Declare that a step term sets `name`, an entry of a dict field, once α is known."""
        self._containers[name][name] = _UnsetValue(self._context.stage_name)

    def build_state(self) -> StageState:
        """The outgoing state. It shares its dicts with this accessor, for deferred fields."""
        values = type(self.values)(**self._fields)
        return StageState(self._counter.increment(), self._scalars, values)

    def _update_bias(self, decay: ScalarOrSchedule) -> jax.Array:
        # The product is stored as its geometric mean, so that setting `count` alone is enough.
        step_count = optax.safe_increment(self.count).astype(self.dtype)
        mean = compute_log_decay(decay, self.count, self.dtype)
        if not isinstance(decay, numbers.Real):
            old_mean = self.cast_scalar(self[MEAN_LOG_DECAY])
            mean = old_mean + (mean - old_mean) / step_count
        self.set_value(MEAN_LOG_DECAY, mean)
        return -jnp.expm1(step_count * mean)

    def _store(self, name: str, value: Tree, bound_rule: storage.BoundRule | None) -> Tree:
        old, skipped = self._old[name], self._context.skipped
        spec = self._specs.get(name)
        if any(map(np.ndim, jax.tree.leaves(skipped))):  # A stack has a flag for each matrix.
            if isinstance(spec, Buffer):
                value, bound_rule = jax.tree.map(jnp.where, skipped, self[name], value), None
            skipped = jax.tree.map(np.all, skipped)
        if isinstance(spec, LeafArray):
            if not jax.tree.leaves(value):
                return value
            value, skipped = trees.strip_metadata(value), trees.strip_metadata(skipped)
        if isinstance(spec, Buffer):
            if spec.where is not None:
                template = storage.get_template(old)
                skipped = jax.tree.map(lambda s, x: None if x is None else s, skipped, template)
            salt = f"{self._context.stage_name}.{name}"
            keys = rounding.make_keys(self._counter.rounding_count, salt)
            value = storage.store_like(value, old, keys, bound_rule, skipped)
        else:  # A copy, since it may be the caller's array, which donation must not share.
            value = jax.tree.map(lambda x, y: jnp.array(x, y.dtype), value, old)
        placed = jax.tree.map(sharding.match_sharding, value, old)
        self._containers[name][name] = trees.restore_skipped_leaves(placed, old, skipped)
        return self._load(name, value)

    def _load(self, name: str, stored: Tree) -> Tree:
        spec = self._specs.get(name)
        if isinstance(spec, LeafArray):
            return trees.restore_metadata(stored, self._context.g)
        return storage.unpack(stored) if isinstance(spec, Buffer) else stored
