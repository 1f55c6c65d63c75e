"""Choices of A with two decays: Lion's and AdEMAMix's."""

from typing import Any, NamedTuple

from gsgd_optax.extend import (
    Buffer,
    FirstMomentState,
    ScalarOrSchedule,
    StateAccessor,
    Transformation,
    Tree,
    UpdateContext,
    check_decay,
    check_nonnegative,
    injectable,
    make_stage,
    map_leaves,
)


class TwoMomentState(NamedTuple):
    m1: Tree
    m2: Tree


@injectable
def lion_first_moment(
    b1: ScalarOrSchedule = 0.9, b2: ScalarOrSchedule = 0.99, *, state_dtype: Any = None
) -> Transformation:
    r"""Interpolate between the gradient and a slow average, as in Lion (Chen et al. 2023).

    $$m = \beta_1 \mu + (1 - \beta_1)\,g, \qquad \mu \leftarrow \beta_2 \mu + (1 - \beta_2)\,g$$

    Examples:
        >>> opt = optax.chain(gx.lion_first_moment(), gx.lr_schedule(1.0))
        >>> print(opt.update(3.0, opt.init(0.0))[0])
        -0.3000
    """
    check_decay(b1=b1, b2=b2)

    def update(context: UpdateContext, state: StateAccessor) -> UpdateContext:
        beta1, one_minus_beta1 = state.get_decay(b1)
        m = map_leaves(lambda mu, g: beta1 * mu + one_minus_beta1 * g, state["mu"], context.g)
        state.update_average("mu", b2, context.g)
        return context.write(m=m)

    spec = FirstMomentState(mu=Buffer())
    return make_stage("lion_first_moment", update, spec, state_dtype=state_dtype)


@injectable
def ademamix_first_moment(
    b1: ScalarOrSchedule = 0.9,
    b3: ScalarOrSchedule = 0.9999,
    alpha: ScalarOrSchedule = 5.0,
    *,
    state_dtype: Any = None,
) -> Transformation:
    r"""Add a slow average to a fast one, as in AdEMAMix (Pagliardini et al. 2024).

    $$m = \hat m_1 + \alpha\,m_2$$

    $m_1$ has the decay $\beta_1$ and bias correction, and $m_2$ has $\beta_3$ and none.

    Examples:
        >>> opt = optax.chain(gx.ademamix_first_moment(b3=0.9), gx.lr_schedule(1.0))
        >>> print(opt.update(2.0, opt.init(0.0))[0])
        -3.000
    """
    check_decay(b1=b1, b3=b3)
    check_nonnegative(alpha=alpha)

    def update(context: UpdateContext, state: StateAccessor) -> UpdateContext:
        fast = state.debias(state.update_average("m1", b1, context.g))
        slow, weight = state.update_average("m2", b3, context.g), state.get_hyperparameter(alpha)
        return context.write(m=map_leaves(lambda m1, m2: m1 + weight * m2, fast, slow))

    spec = TwoMomentState(m1=Buffer(), m2=Buffer())
    return make_stage(
        "ademamix_first_moment", update, spec, state_dtype=state_dtype, debias_decay=b1
    )
