"""The optimizer for deterministic smooth losses."""

import optax

from gsgd_optax.extend import Transformation, Tree, injectable, make_preset
from gsgd_optax.stages.learning_rate import lr_schedule
from gsgd_optax.stages.quasi_newton import quasi_newton
from gsgd_optax.stages.quasi_newton.bounds import Bounds, make_box


@injectable(static=["memory", "bounds"])
def auto_full_batch(*, memory: int | None = None, bounds: Bounds | None = None) -> Transformation:
    r"""Minimize a smooth, deterministic loss with L-BFGS: $W_{k+1} = W_k - H_k^{-1} g$.

    Pass the loss to `update` as `value=`, as `fit` does, so that a step which raises it is
    shortened. `params` is the next point to try, and `eval_params` returns the best point so far.

    Args:
        memory: The number of curvature pairs, as in `quasi_newton`.
        bounds: `(lower, upper)`, each a scalar or a pytree with a scalar, an array or None for
            each leaf or subtree of the params. Entries may be infinite.

    Examples:
        >>> p, opt = gx.problems.rosenbrock(), gx.auto_full_batch(bounds=(-2.0, 0.5))
        >>> print(gx.fit(p.loss, p.params, p.data, opt, epochs=100).params)
        [0.5 0.25]
    """
    preset = make_preset(quasi_newton(memory, bounds=bounds), lr_schedule(1.0))

    def init_state(params: Tree) -> optax.OptState:
        make_box(bounds, params)  # Validates here, since the stage sees 16-bit weights as float32.
        return preset.init(params)

    return Transformation(init_state, preset.update)
