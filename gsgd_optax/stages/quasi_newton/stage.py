"""The `quasi_newton` stage: its state, and the conversion between pytrees and the search."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gsgd_optax.extend import (
    StateAccessor,
    Transformation,
    Tree,
    UpdateContext,
    average_over_replicas,
    check_count,
    compute_max_norm,
    injectable,
    make_stage,
    match_sharding,
    require_whole_arrays,
    select,
    zeros_like,
)
from gsgd_optax.stages.quasi_newton.bounds import Bounds, Box, check_bounds, make_box
from gsgd_optax.stages.quasi_newton.curvature import init_pairs
from gsgd_optax.stages.quasi_newton.diagonal import init_diagonal
from gsgd_optax.stages.quasi_newton.packing import Leaves, Packing
from gsgd_optax.stages.quasi_newton.search import Iterate, advance_search
from gsgd_optax.stages.quasi_newton.trial import Point, SearchState, evaluate_trial


class QuasiNewtonState(NamedTuple):
    """The base of the next step, the best point so far, and the inverse Hessian."""

    base: Tree
    base_grad: Tree
    best: Tree
    has_best: Any  # A row for each weight: False before a step, and without a gradient.
    diagonal: Tree
    pairs: Any
    search: Any

    def get_eval_params(self, weights: dict[Any, Any]) -> dict[Any, jax.Array]:
        """The best point, for `eval_params`."""
        (flags,), points = jax.tree.leaves(self.has_best), {}
        for index, (path, best) in enumerate(jax.tree.leaves_with_path(self.best)):
            flag = flags[..., index, 0]  # The leading axes are those of a vmap.
            flag = jnp.expand_dims(flag, range(flag.ndim, best.ndim))
            current = jnp.asarray(weights[path], best.dtype)
            points[path] = select(flag, best, current)
        return points


def _init_search(weights: Tree) -> SearchState:
    return SearchState(*[0.0] * 8, jnp.int32(0), False, False)  # type: ignore[arg-type, call-arg]


def _read_loss(value: Any, grads: Leaves, dtype: Any) -> tuple[jax.Array, jax.Array | None]:
    """The loss and its resolution, or 0 and None if `value` was not passed."""
    if value is None:
        return jnp.zeros([], dtype), None
    if jnp.ndim(value) or jnp.iscomplexobj(value):
        raise ValueError(f"value must be the loss as a real scalar, got {jax.typeof(value)}")
    eps = max(float(jnp.finfo(jnp.result_type(value, float)).eps), float(jnp.finfo(dtype).eps))
    gradient_norm = compute_max_norm(grads)
    loss = average_over_replicas(jnp.asarray(value, dtype), gradient_norm)
    return loss, jnp.where(jnp.isfinite(loss), eps * jnp.abs(loss), 0)


def _compute_direction(context: UpdateContext, state: StateAccessor, box: Box) -> Leaves:
    params = jax.tree.leaves(context.params)
    structure: Any = jax.tree.structure(context.params)
    is_skipped = jax.tree.leaves(context.skipped)
    base_x, base_grad, best, diagonal = (
        jax.tree.leaves(state[name]) for name in ("base", "base_grad", "best", "diagonal")
    )
    # A weight without a gradient counts as fixed at the base.
    x = [b if skip else p for skip, p, b in zip(is_skipped, params, base_x, strict=True)]
    box = Box([None if skip else pair for skip, pair in zip(is_skipped, box.limits, strict=True)])
    grads = [jnp.asarray(g, p.dtype) for g, p in zip(jax.tree.leaves(context.g), x, strict=True)]
    x, grads = (list(map(match_sharding, leaves, base_x)) for leaves in (x, grads))
    base_grad = [g if skip else b for skip, g, b in zip(is_skipped, grads, base_grad, strict=True)]
    packing = Packing(params)
    x, grads, base_x, base_grad, best, diagonal = map(
        packing.pack_leaves, (x, grads, base_x, base_grad, best, diagonal)
    )
    box = box.pack_limits(packing)
    has_gradient = ~jnp.array(is_skipped)[:, None]
    has_base = jnp.all(state["has_best"] == has_gradient)

    loss, loss_ulp = _read_loss(context.extra_args.get("value"), grads, state.dtype)
    is_feasible, search = box.contains(x), state["search"]
    point, base = Point(x, grads, loss), Point(base_x, base_grad, search.base_loss)
    # An evaluation outside the bounds is discarded, like one that is not finite.
    checked_point = point._replace(loss=jnp.where(is_feasible, loss, jnp.nan))
    trial = evaluate_trial(checked_point, base, search, box, has_base, loss_ulp)
    old = Iterate(base, best, diagonal, state["pairs"], search)
    new, target = advance_search(old, point, trial, box, 0.0 if loss_ulp is None else loss_ulp)

    # There is no point to return to if the start, or the best point itself, is not finite.
    is_at_best = compute_max_norm(optax.tree.sub(x, best)) == 0
    has_no_finite_point = ~trial.is_finite & (~trial.is_requested | is_at_best)
    fallback = [jnp.where(is_feasible, jnp.nan, leaf) for leaf in box.project(x)]
    target = select(has_no_finite_point, fallback, target)

    weight_fields = {"base": new.base.x, "base_grad": new.base.grad, "best": new.best}
    for name, leaves in (weight_fields | {"diagonal": new.diagonal}).items():
        state.set_value(name, structure.unflatten(packing.unpack_leaves(leaves)))
    state.set_value("has_best", has_gradient & ~has_no_finite_point)
    state.set_value("pairs", new.pairs)
    state.set_value("search", new.search)
    return packing.unpack_leaves(box.compute_difference(x, target))


@injectable(static=["memory", "bounds"])
def quasi_newton(memory: int | None = None, *, bounds: Bounds | None = None) -> Transformation:
    r"""L-BFGS (Nocedal 1980) as $A$: $m \approx H^{-1} g$, for a deterministic loss and rate 1.

    It takes one gradient a step, and the loss if `update` receives it as `value=`. A step whose
    loss is higher or not finite is shortened by the next one, so the params are trial points and
    `eval_params` returns the best. Without `value`, the loss is estimated from the slopes.

    Args:
        memory: The number of pairs of weight-sized arrays to keep. For $n \le 1024$ weights the
            default is $4n + 4$, at most 256. Above, it is as many as fit in 256 MiB, from 5 to 64.
        bounds: `(lower, upper)`, each a scalar or a pytree with a scalar, an array or None for
            each leaf or subtree of the params. Entries may be infinite.

    Examples:
        >>> p, opt = gx.problems.rosenbrock(), optax.chain(gx.quasi_newton(), gx.lr_schedule(1.0))
        >>> print(gx.fit(p.loss, p.params, p.data, opt, epochs=100).params)
        [1.000 1.000]
    """
    if memory is not None:
        check_count(memory=memory)
    check_bounds(bounds)

    def update(context: UpdateContext, state: StateAccessor) -> UpdateContext:
        params = context.require("params")
        require_whole_arrays(context.stage_name, context.g)
        if not any(x.size for x in jax.tree.leaves(params)):
            return context.write(m=context.g)
        with jax.numpy_dtype_promotion("standard"):
            m = _compute_direction(context, state, make_box(bounds, context.input_params))
        return context.write(m=jax.tree.unflatten(jax.tree.structure(params), m))

    spec = QuasiNewtonState(
        base=zeros_like,
        base_grad=zeros_like,
        best=zeros_like,
        has_best=lambda weights: jnp.zeros((len(jax.tree.leaves(weights)), 1), bool),
        diagonal=init_diagonal,
        pairs=functools.partial(init_pairs, memory=memory),
        search=_init_search,
    )
    return make_stage("quasi_newton", update, spec)
