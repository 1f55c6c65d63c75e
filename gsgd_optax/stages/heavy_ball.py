"""The heavy-ball term β_k (W_k − W_{k−1})."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from gsgd_optax.extend import (
    Buffer,
    Scalar,
    ScalarOrSchedule,
    StateAccessor,
    Transformation,
    Tree,
    UpdateContext,
    check_decay,
    check_nonnegative,
    injectable,
    make_stage,
)
from gsgd_optax.stages.rules import MomentumRule


class HeavyBallState(NamedTuple):
    """`slot` holds the last step as `trace`, and a `MomentumRule`'s state as `rule_state`.

    It is a dict because `lr_schedule` fills it, once the step is known.
    """

    slot: dict[str, Any]


class LookaheadHeavyBallState(HeavyBallState):
    """The same under `at_lookahead`, where the caller's params are the lookahead point."""

    __slots__ = ()


@dataclass(frozen=True)
class HeavyBallTerm:
    """β_k and the last step, with write access to `heavy_ball`'s state for the next step."""

    beta: Scalar
    last_step: Tree
    state: StateAccessor
    momentum: ScalarOrSchedule | MomentumRule
    lookahead: ScalarOrSchedule | None

    @property
    def is_at_lookahead(self) -> bool:
        return isinstance(self.state.values, LookaheadHeavyBallState)

    @property
    def is_lookahead_beta(self) -> bool:
        """Whether the coefficient stored a step ago is β_k. A traced one may have been changed."""
        return self.lookahead is None and not isinstance(self.momentum, jax.Array)

    @property
    def lookahead_ratio(self) -> float | None:
        """The lookahead coefficient over β, where both are constants and it is at most 1."""
        c, beta = self.lookahead, self.momentum
        return c / beta if isinstance(c, float) and isinstance(beta, float) and c < beta else None

    def compute_offset(self) -> Tree:
        """From W_k to the lookahead point."""
        return jax.tree.map(lambda s: self.state["lookahead"] * s, self.last_step)

    def store_step(self, step: Tree, grad: Tree) -> tuple[Tree, Scalar]:
        """Fill the slot. Returns the step as stored, and the next lookahead coefficient."""
        state = self.state
        step = state.set_value("trace", step)
        if isinstance(self.momentum, MomentumRule):
            k = state.count.astype(state.dtype)
            beta, rule_state = self.momentum.update(k, grad, step, state["rule_state"])
            coefficient = state.set_value("next_momentum", beta)
            state.set_value("rule_state", rule_state)
        else:
            coefficient = state.get_hyperparameter(self.momentum, next_step=True)
        if self.lookahead is not None:
            coefficient = state.get_hyperparameter(self.lookahead, next_step=True)
        state.set_value("lookahead", coefficient)
        return step, coefficient


@injectable
def heavy_ball(
    momentum: ScalarOrSchedule | MomentumRule = 0.9,
    *,
    lookahead: ScalarOrSchedule | None = None,
    state_dtype: Any = None,
) -> Transformation:
    r"""Add the momentum term $\beta_k\,(W_k - W_{k-1})$ (Polyak 1964), not scaled by $\alpha$.

    It stores the last step, not the last weights, so rounding does not feed back and loading
    new weights gives them no velocity.

    Args:
        momentum: $\beta_k$, as a number, a schedule or a `MomentumRule`.
        lookahead: The coefficient of the lookahead point, where it is not $\beta_k$.
        state_dtype: `bfloat16` or `int8` to store the last step compactly.

    Examples:
        >>> opt = optax.chain(gx.heavy_ball(0.9), gx.lr_schedule(0.1))
        >>> _, state = opt.update(1.0, opt.init(0.0))
        >>> print(opt.update(1.0, state)[0])
        -0.1900
    """
    slot: dict[str, Any] = {"trace": Buffer()}
    scalars = {"momentum": 0.0, "lookahead": 0.0}
    if isinstance(momentum, MomentumRule):
        slot["rule_state"], scalars["next_momentum"] = momentum.init, 0.0
    else:
        check_decay(momentum=momentum)
    check_nonnegative.optional(lookahead=lookahead)

    def update(context: UpdateContext, state: StateAccessor) -> UpdateContext:
        has_rule = isinstance(momentum, MomentumRule)
        beta = state["next_momentum"] if has_rule else state.get_hyperparameter(momentum)
        state.set_value("momentum", beta)
        state.defer("trace")
        term = HeavyBallTerm(beta, state["trace"], state, momentum, lookahead)
        return context.write(heavy_ball=term)

    spec = HeavyBallState(slot)
    return make_stage("heavy_ball", update, spec, state_dtype=state_dtype, scalars=scalars)
