"""Running stages in the eigenbasis of the gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gsgd_optax.extend import (
    Scalar,
    StateAccessor,
    Transformation,
    Tree,
    UpdateContext,
    check_count,
    check_decay,
    make_stage,
    require_whole_arrays,
    sharding,
    trees,
)
from gsgd_optax.matrix import stacking
from gsgd_optax.matrix.basis import Basis
from gsgd_optax.matrix.polar import adjoint, scale_to_unit_max
from gsgd_optax.matrix.roles import infer_roles
from gsgd_optax.stages.squaring import clip_for_squaring

_WARMUP_REFRESH_COUNT = 10


class BasisPair(NamedTuple):
    """The bases of one stack of matrices. None is the identity."""

    fan_in: Basis | None
    fan_out: Basis | None

    def map_sides(self, function: Callable[[Basis, jax.Array], Basis], g: jax.Array) -> "BasisPair":
        sides = zip(self, (g, adjoint(g)), strict=True)
        return BasisPair(*(None if basis is None else function(basis, x) for basis, x in sides))


class EigenbasisState(NamedTuple):
    bases: Any  # A BasisPair for each stack.
    steps_to_refresh: Any
    inner_state: Any


@functools.partial(jax.jit, static_argnames=("rotation", "precision"), inline=True)
def _rotate_stack(x: jax.Array, bases: BasisPair, rotation: Any, precision: str) -> jax.Array:
    if bases.fan_in is not None:
        x = rotation(bases.fan_in, x, precision)
    return x if bases.fan_out is None else adjoint(rotation(bases.fan_out, adjoint(x), precision))


def _update_bases(
    function: Callable[[Basis, jax.Array], Basis],
    plans: Sequence[stacking.StackPlan],
    context: UpdateContext,
    all_bases: Any,
) -> Any:
    """basis ← function(basis, G) on each side of each stack, except at skipped leaves."""
    grads, skipped = jax.tree.leaves(context.g), jax.tree.leaves(context.skipped)

    def update_stack(plan: stacking.StackPlan, _: Any, leaves: Any, old: BasisPair) -> BasisPair:
        stack = stacking.stack_matrices(plan, leaves)
        new = stacking.map_stack(lambda g, bases: bases.map_sides(function, g), stack, old)
        is_skipped = np.repeat(plan.select_leaves(skipped), plan.matrix_counts)[:, None, None]
        if not is_skipped.any():
            return new
        return jax.tree.map(functools.partial(jnp.where, is_skipped), old, new)

    new_bases = []
    for plan, bases in zip(plans, all_bases, strict=True):
        update = sharding.with_auto_axes(functools.partial(update_stack, plan), like=bases)
        new_bases.append(update(grads[plan.indices[0]], plan.select_leaves(grads), bases))
    return tuple(new_bases)


def eigenbasis(
    *stages: Transformation,
    rank: int | None = 16,
    decay: Scalar = 0.8,
    two_sided: bool = False,
    max_size: int | None = None,
    refresh_interval: int | None = None,
    precision: str = "highest",
    kinds: Sequence[str] = ("matrix", "head", "embedding"),
    roles: Any = None,
) -> Transformation:
    r"""Run stages on each matrix in the eigenbases $U$ of the average $GG^T$ and $V$ of $G^TG$.

    $$m = U\,\tilde d\,V^T, \qquad \tilde d \text{ the stages' direction for } U^TGV$$

    This is SOAP's rotation (Vyas et al. 2024), with $G$ of shape (fan-in, fan-out). An $m$ written
    before it is rotated along with $G$. Vectors are not rotated. One power iteration refreshes the
    bases on each of the first 10 steps, and then at intervals.

    Args:
        *stages: Stages that write $v$, $w$, $m$ or a direction. Their state stays in the basis.
        rank: On an axis longer than twice this, only this many leading eigenvectors are tracked,
            and the rest of the basis stays near the axes. None gives full bases.
        decay: The factor on the average $GG^T$ before each gradient is added to it.
        two_sided: Whether to rotate the fan-out too. Otherwise $V = I$.
        max_size: An axis longer than this is not rotated.
        refresh_interval: The steps between refreshes, with every gradient added to the average
            after its step. By default the interval is a tenth of the run so far, from 10 to 100,
            and only the gradient of a refresh is added, scaled to a largest entry of 1.
        precision: That of the rotations, as in `jnp.matmul`.
        kinds: The roles to rotate.
        roles: Overrides of the inferred roles, as in `describe_params`.

    Examples:
        >>> sign = gx.ema_second_moment(0.0), gx.variance_correction(1e-4)
        >>> opt = optax.chain(gx.eigenbasis(*sign), gx.lr_schedule(1.0))
        >>> grad = jnp.array([[3.0], [4.0]])
        >>> print(opt.update(grad, opt.init(grad))[0].T)
        [[-0.60 -0.80]]
    """
    if not stages:
        raise ValueError("eigenbasis needs the stages to run in the basis, such as Adam's three.")
    counts = {"rank": rank, "max_size": max_size, "refresh_interval": refresh_interval}
    check_count(**{name: value for name, value in counts.items() if value is not None})
    check_decay.constant(decay=decay)
    inner = optax.chain(*stages)

    def plan_stacks(tree: Tree) -> list[stacking.StackPlan]:
        return stacking.plan_stacks(tree, infer_roles(tree, roles), kinds, is_stored=True)

    def init_bases(weights: Tree) -> Any:
        def init_side(plan: stacking.StackPlan, size: int) -> Basis | None:
            if not 1 < size <= (max_size or size):
                return None
            basis = Basis.make_identity(sum(plan.matrix_counts), size, rank, plan.dtype)
            return stacking.shard_stack_like(basis, leaves[plan.indices[0]])

        leaves = jax.tree.leaves(weights)
        pairs = tuple(
            BasisPair(init_side(plan, plan.fan_in), init_side(plan, plan.fan_out * two_sided))
            for plan in plan_stacks(weights)
        )
        return pairs if jax.tree.leaves(pairs) else trees.strip_metadata(())

    def refresh_bases(plans: Any, context: UpdateContext, state: StateAccessor) -> Any:
        """Returns the bases for this step, and stores those for the next."""
        k, is_due = state.count, state["steps_to_refresh"] == 0
        interval = refresh_interval or jnp.clip(k // 10, 10, 100)
        interval = jnp.where(k < _WARMUP_REFRESH_COUNT, 1, interval)
        state.set_value(
            "steps_to_refresh", jnp.where(is_due, interval, state["steps_to_refresh"]) - 1
        )
        gamma = state.get_hyperparameter(decay)

        def refresh_side(basis: Basis, g: jax.Array) -> Basis:
            if refresh_interval is None:
                basis = basis.add_gradient(scale_to_unit_max(g)[0], gamma, "highest")
            return basis.refresh()

        def add_gradient(basis: Basis, g: jax.Array) -> Basis:
            return basis.add_gradient(clip_for_squaring(g, 2.0**-16), gamma, precision)

        refresh = functools.partial(_update_bases, refresh_side, plans, context)
        bases = stored = jax.lax.cond(is_due, refresh, lambda same: same, state["bases"])
        if refresh_interval is not None:
            stored = _update_bases(add_gradient, plans, context, bases)
        state.set_value("bases", stored)
        return bases

    def update(context: UpdateContext, state: StateAccessor) -> UpdateContext:
        require_whole_arrays("eigenbasis", context.g)
        plans = plan_stacks(context.g) if isinstance(state["bases"], tuple) else []
        bases = refresh_bases(plans, context, state) if plans else ()

        def rotate(rotation: Any, tree: Tree) -> Tree:
            function = functools.partial(_rotate_stack, rotation=rotation, precision=precision)
            return stacking.map_matrices(
                function, plans, tree, cache=context.stack_cache, stacked_args=bases
            )

        has_m = "m" in context.writers
        rotated = context.make_inner_context(rotate(Basis.rotate_in, context.g))
        if has_m:
            rotated = rotated.write(m=rotate(Basis.rotate_in, context.m))
        rotated, inner_state = inner.update(rotated, state["inner_state"], **context.extra_args)
        allowed_terms = {"v", "w", "m", "mean", "direction"}
        if not isinstance(rotated, UpdateContext) or rotated.writers.keys() - allowed_terms:
            raise ValueError(
                "eigenbasis runs only stages that write v, w, m or a direction: move heavy_ball, "
                "weight decay, proximal and the closing stage after it."
            )
        state.set_value("inner_state", inner_state)
        m = rotate(Basis.rotate_out, rotated.get_direction())
        return context.replace(m=m) if has_m else context.write(m=m)

    spec = EigenbasisState(init_bases, lambda _: jnp.int32(0), inner.init)
    return make_stage("eigenbasis", update, spec)
