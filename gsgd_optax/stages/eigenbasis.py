"""Running stages in the eigenbasis of the gradients."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gsgd_optax.extend import (
    MatrixStage,
    Scalar,
    StackableStage,
    StackLayout,
    StateAccessor,
    Transformation,
    Tree,
    UpdateContext,
    call_rounded,
    check_count,
    check_decay,
    make_layout_stage,
)
from gsgd_optax.stages.linalg.basis import Basis, make_identity_basis
from gsgd_optax.stages.linalg.products import adjoint, scale_to_unit_max
from gsgd_optax.stages.squaring import clip_for_squaring

_WARMUP_STEP_COUNT = 10
_MIN_INTERVAL, _MAX_INTERVAL = 10, 100


class BasisPair(NamedTuple):
    """The bases of one stack of matrices. None is the identity."""

    fan_in: Basis | None
    fan_out: Basis | None


class EigenbasisState(NamedTuple):
    bases: Any  # A BasisPair for each stack.
    steps_to_refresh: Any
    inner_state: Any
    layout: Any = None


@functools.partial(jax.jit, static_argnums=(2, 3, 4), inline=True)
def _rotate_stack(
    x: jax.Array, bases: BasisPair, method: str, precision: str, dtype: Any
) -> jax.Array:
    def rotate_sides(x: jax.Array, bases: BasisPair) -> jax.Array:
        if bases.fan_in is not None:
            x = getattr(bases.fan_in, method)(x, precision)
        if bases.fan_out is not None:
            x = adjoint(getattr(bases.fan_out, method)(adjoint(x), precision))
        return x

    return call_rounded(rotate_sides, dtype, x, bases)


@functools.partial(jax.jit, static_argnums=(5, 6, 7, 8), inline=True)
def _update_basis(
    basis: Basis,
    g: jax.Array,
    is_due: jax.Array,
    is_first: jax.Array,
    decay: Scalar,
    side: int,
    adds_every_gradient: bool,
    precision: str,
    dtype: Any,
) -> tuple[Basis, Basis]:
    """The basis for this step, and that for the next."""

    def add_gradient(basis: Basis, g: jax.Array) -> Basis:
        factor = jnp.where(is_first, 0, decay).astype(g.dtype)  # The first one counts once.
        return basis.add_gradient(adjoint(g) if side else g, factor, precision)

    def refresh_basis(basis: Basis, g: jax.Array) -> Basis:
        def add_unit_gradient() -> Basis:
            return add_gradient(basis, scale_to_unit_max(g.astype(basis[0].dtype))[0])

        # A first step in the identity basis would leave its squares in v, at the wrong indices.
        if adds_every_gradient:
            basis = jax.lax.cond(is_first, add_unit_gradient, lambda: basis)
        else:
            basis = add_unit_gradient()
        return basis.refresh_vectors(precision)

    # A conditional stores its operands, so it takes the gradient as it was stacked.
    current = call_rounded(
        lambda g: jax.lax.cond(is_due, refresh_basis, lambda x, _: x, basis, g), dtype, g
    )
    if not adds_every_gradient:
        return current, current
    return current, add_gradient(current, clip_for_squaring(g.astype(basis[0].dtype), 2.0**-16))


def eigenbasis(
    *stages: Transformation,
    rank: int | None = 16,
    decay: Scalar = 0.8,
    two_sided: bool = False,
    max_size: int | None = None,
    max_width: int | None = None,
    refresh_interval: int | None = None,
    precision: str = "highest",
    dtype: Any = None,
    kinds: Sequence[str] = ("matrix", "head", "embedding"),
    roles: Any = None,
) -> Transformation:
    r"""Run stages on each matrix in the eigenbases $U$ of the average $GG^T$ and $V$ of $G^TG$.

    $$m = U\,\tilde d\,V^T, \qquad \tilde d \text{ the stages' direction for } U^TGV$$

    This is SOAP's rotation (Vyas et al. 2024), with $G$ of shape (fan-in, fan-out). An $m$ written
    before it is rotated along with $G$. Vectors are not rotated. One power iteration refreshes the
    bases on each of the first 10 steps, and then at intervals, in which they take turns.

    Args:
        *stages: Stages that write $v$, $w$, $m$ or a direction. Their state stays in the basis,
            and is stacked if each is element-wise or a matrix stage.
        rank: On an axis longer than twice this, only this many leading eigenvectors are tracked,
            and the rest of the basis stays near the axes. None gives full bases.
        decay: The factor on the average $GG^T$ before each gradient is added to it.
        two_sided: Whether to rotate the fan-out too. Otherwise $V = I$.
        max_size: An axis longer than this is not rotated.
        max_width: A matrix whose axes are both longer than this is not rotated.
        refresh_interval: The steps between refreshes, with every gradient added to the average
            after its step, and the first basis from the first gradient. By default the interval is
            a tenth of the run so far, from 10 to 100, and only the gradient of a refresh is added,
            scaled to a largest entry of 1.
        precision: That of the rotations, as in `jnp.matmul`.
        dtype: With `bfloat16`, a GPU or TPU stacks and rotates large matrices in that dtype.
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
    counts = {"rank": rank, "max_size": max_size, "max_width": max_width}
    counts["refresh_interval"] = refresh_interval
    check_count(**{name: value for name, value in counts.items() if value is not None})
    check_decay.constant(decay=decay)
    is_stacked = all(isinstance(stage, StackableStage) for stage in stages)

    def init_bases(stack: jax.Array) -> BasisPair:
        count, fan_in, fan_out = stack.shape
        if max_width is not None and min(fan_in, fan_out) > max_width:
            return BasisPair(None, None)
        return BasisPair._make(
            make_identity_basis(count, n, rank, stack.dtype) if 1 < n <= (max_size or n) else None
            for n in (fan_in, fan_out * two_sided)
        )

    def init_stages(layout: StackLayout) -> Any:
        stacked = layout.stack_weights() if is_stacked else layout.weights
        return tuple(
            x.init(layout.weights if isinstance(x, MatrixStage) else stacked) for x in stages
        )

    def update_bases(layout: StackLayout, g: Tree, state: StateAccessor) -> list[BasisPair]:
        """Returns the bases for this step, and stores those for the next."""
        k, countdown = state.count, state["steps_to_refresh"]
        interval = refresh_interval or jnp.clip(k // 10, _MIN_INTERVAL, _MAX_INTERVAL)
        interval = jnp.where(k < _WARMUP_STEP_COUNT, 1, interval)
        state.set_value("steps_to_refresh", jnp.where(countdown == 0, interval, countdown) - 1)
        phases = itertools.cycle(range(refresh_interval or _MIN_INTERVAL))
        gamma = state.get_hyperparameter(decay)

        def update_pair(index: int, old: BasisPair) -> tuple[BasisPair, ...]:
            sides: list[Any] = [(None, None)] * 2
            options = refresh_interval is not None, precision, layout.get_dtype(index)
            for side, basis in enumerate(old):
                if basis is not None:
                    is_due = (k <= _WARMUP_STEP_COUNT) | (countdown == next(phases))
                    sides[side] = _update_basis(
                        basis, g.stacks[index], is_due, k == 0, gamma, side, *options
                    )
            return tuple(BasisPair(*x) for x in zip(*sides, strict=True))

        results = [
            layout.update_state(index, functools.partial(update_pair, index), old)
            for index, old in enumerate(state["bases"])
        ]
        state.set_value("bases", tuple(stored for _, stored in results))
        return [current for current, _ in results]

    def update(context: UpdateContext, layout: StackLayout, state: StateAccessor) -> UpdateContext:
        leaves, has_m = layout.from_context(context), "m" in context.writers
        inner_layout = layout if is_stacked else leaves
        g = layout.convert_term(context.g, leaves)
        bases = update_bases(layout, g, state) if layout.plans else []

        def rotate_term(method: str, term: Tree) -> Tree:
            return layout.map_stacks(
                lambda i, x: _rotate_stack(x, bases[i], method, precision, layout.get_dtype(i)),
                term,
            )

        rotated = context.make_inner_context(
            inner_layout.convert_term(rotate_term("rotate_in", g), layout), inner_layout
        )
        if has_m:
            m = rotate_term("rotate_in", layout.convert_term(context.m, leaves))
            rotated = rotated.write(m=inner_layout.convert_term(m, layout))
        inner_state = inner_layout.move_buffers(state["inner_state"], is_loading=True)
        rotated, inner_state = optax.chain(*stages).update(
            rotated, inner_state, **context.extra_args
        )
        allowed_terms = {"v", "w", "m", "mean", "direction"}
        is_open = isinstance(rotated, UpdateContext)
        if not is_open or rotated.step_rules or rotated.writers.keys() - allowed_terms:
            raise ValueError(
                "eigenbasis runs only stages that write v, w, m or a direction: move heavy_ball, "
                "weight decay, proximal and the closing stage after it."
            )
        state.set_value("inner_state", inner_layout.move_buffers(inner_state, is_loading=False))
        m = rotate_term("rotate_out", layout.convert_term(rotated.get_direction(), inner_layout))
        m = leaves.convert_term(m, layout)
        return context.replace(m=m) if has_m else context.write(m=m)

    spec = EigenbasisState(lambda x: x.init_states(init_bases), lambda _: jnp.int32(0), init_stages)
    return make_layout_stage("eigenbasis", update, spec, kinds=kinds, roles=roles, dtype=dtype)
