"""Convergence tests that read any optimizer's state."""

import jax
import jax.numpy as jnp
import optax

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.extend import compute_max_norm
from gsgd_optax.stages.quasi_newton import QuasiNewtonState
from gsgd_optax.wrappers.state_tree import get_array, iterate_states


def _find_quasi_newton_states(opt_state: optax.OptState) -> list[QuasiNewtonState]:
    return [node.values for node in iterate_states(opt_state) if node.has_type(QuasiNewtonState)]


def compute_projected_gradient_norm(
    grads: Tree, params: Tree, opt_state: optax.OptState
) -> jax.Array:
    r"""Measure convergence as $\|W - \mathrm{project}(W - g)\|_\infty$, which is 0 at an optimum.

    For the weights that `auto_full_batch` trains, $W$ is the point that `eval_params` returns, and
    the projection clips to the bounds. Any other weight counts with its largest gradient.

    Args:
        grads: The gradient that the last `update` received.
        params: The params, which tell the weights from the other leaves.
        opt_state: The state that the last `update` returned.

    Examples:
        >>> opt = gx.auto_full_batch(bounds=(0.0, 1.0))
        >>> _, state = opt.update(3.0, opt.init(0.25), 0.25)
        >>> print(gx.compute_projected_gradient_norm(3.0, 0.25, state))
        0.25
    """
    remaining, norms = trees.index_by_path(trees.align_gradients(grads, params)), []
    for state in _find_quasi_newton_states(opt_state):
        if paths := trees.index_by_path(state.best):
            norm = get_array(state.search.best_gradient_norm)
            norms.append(jnp.where(get_array(state.has_best).any(), norm, jnp.inf))
            remaining = {path: g for path, g in remaining.items() if path not in paths}
    norms += map(compute_max_norm, remaining.values())
    dtype = trees.get_scalar_dtype(params)
    return compute_max_norm(optax.tree.cast(norms, dtype)).astype(dtype)


def rejects_nonfinite_steps(opt_state: optax.OptState) -> bool:
    """Whether the optimizer recovers from a step to a point whose loss is not finite."""
    return bool(_find_quasi_newton_states(opt_state))
