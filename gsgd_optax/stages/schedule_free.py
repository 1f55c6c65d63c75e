"""Schedule-free averaging, as a change to the step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gsgd_optax.extend import (
    Buffer,
    Scalar,
    ScalarOrSchedule,
    StateAccessor,
    Step,
    Transformation,
    Tree,
    UpdateContext,
    check_decay,
    check_nonnegative,
    divide_safely,
    injectable,
    make_stage,
    map_leaves,
    unpack,
)


class ScheduleFreeState(NamedTuple):
    """`slot` holds y − x as `offset`. It is a dict because `lr_schedule` fills it."""

    slot: dict[str, Any]

    def get_eval_params(self, weights: dict[Any, jax.Array]) -> dict[Any, jax.Array]:
        offsets = jax.tree.leaves_with_path(unpack(self.slot["offset"]))
        return {path: weights[path] - offset for path, offset in offsets}


@injectable
def schedule_free_average(
    learning_rate: ScalarOrSchedule = 1.0,
    b1: Scalar = 0.9,
    weight_lr_power: Scalar = 2.0,
    *,
    state_dtype: Any = None,
) -> Transformation:
    r"""Apply the step $u$ to $z$, and hold the params between $z$ and its average $x$.

    $$z \leftarrow z + u, \qquad x \leftarrow x + c_k\,(z - x), \qquad
      y = \beta_1 x + (1 - \beta_1)\,z$$

    The loop's params are $y$, and `eval_params` returns $x$ (Defazio et al. 2024). The state is
    $y - x$, so rounding it does not move $x$.

    Args:
        learning_rate: As in optax, step $k$ has the weight $(\max_{i \le k} \alpha_{i+1})^p$, and
            $c_k$ is its share of the weights so far. A constant gives the uniform average.
        b1: $\beta_1$.
        weight_lr_power: $p$.
        state_dtype: `bfloat16` or `int8` to store $y - x$ compactly.

    Examples:
        >>> opt = optax.chain(gx.schedule_free_average(b1=0.5), gx.lr_schedule(1.0))
        >>> first, state = opt.update(-2.0, opt.init(0.0))
        >>> second, state = opt.update(-2.0, state)
        >>> print(first + second, gx.eval_params(first + second, state))
        3.5 3.0
    """
    check_nonnegative(learning_rate=learning_rate)
    check_nonnegative.constant(weight_lr_power=weight_lr_power)
    check_decay.constant(b1=b1)

    def update(context: UpdateContext, state: StateAccessor) -> UpdateContext:
        rate = state.get_hyperparameter(learning_rate, next_step=True)
        max_rate = state.set_value("max_lr", jnp.maximum(state["max_lr"], rate))
        weight = max_rate ** state.get_hyperparameter(weight_lr_power)
        c = divide_safely(weight, state.set_value("weight_sum", state["weight_sum"] + weight), 0)
        z_share, offset = state.get_decay(b1)[1], state["offset"]
        state.defer("offset")

        def move_params(step: Step) -> Tree:
            if others := {"heavy_ball", "proximal", "quasi_newton"} & {*step.context.stage_names}:
                raise ValueError(
                    f"{min(others)} needs the params to be the iterate, but schedule_free_average "
                    "holds them at an interpolation: remove one of the two."
                )
            gap = map_leaves(lambda old, u: old * (1 / z_share) + u, offset, step.value)  # z − x.
            new = state.set_value("offset", map_leaves(lambda x: (1 - c) * z_share * x, gap))
            return map_leaves(lambda x, new, old: c * x + (new - old), gap, new, offset)

        return context.map_step(move_params)

    spec, scalars = ScheduleFreeState({"offset": Buffer()}), {"max_lr": 0.0, "weight_sum": 0.0}
    return make_stage(
        "schedule_free_average", update, spec, state_dtype=state_dtype, scalars=scalars
    )
