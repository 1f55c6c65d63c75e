"""Converting the format-1 state of `quasi_newton`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gsgd_optax.core import sharding, trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.stages.quasi_newton import QuasiNewtonState
from gsgd_optax.stages.quasi_newton.curvature import CurvaturePairs
from gsgd_optax.stages.quasi_newton.packing import Packing
from gsgd_optax.state_import.source_tree import normalize_path, read_source

_MEASURED, _UNKNOWN = 0, 3  # The stored status of the base's gradient. 1 and 2 are interpolated.


def convert_quasi_newton_state(stored: dict[str, Any], target: QuasiNewtonState) -> Any:
    """Carry over the base point and the newest curvature pairs that `target` has room for."""
    base, base_grad = (_read_leaves(stored[name], target.base) for name in ("base", "base_grad"))
    status, pairs = int(stored["status"]), stored["pairs"]
    search = target.search._replace(
        best_gradient_norm=np.inf,
        radius=stored["radius"],
        step_norm=stored["radius"],
        gamma=stored["gamma"] if np.any(pairs["cos"]) else 0.0,
        last_norm_ratio=pairs["scale"][int(pairs["newest"])],
        is_base_interpolated=status not in (_MEASURED, _UNKNOWN),
        is_loss_ignored=status != _UNKNOWN,  # Format 1 has no loss for the base.
    )
    converted = QuasiNewtonState(
        base=base,
        base_grad=base_grad,
        best=base,
        has_best=np.full(np.shape(jax.tree.leaves(target.has_best)[0]), status != _UNKNOWN),
        diagonal=target.diagonal,
        pairs=_convert_pairs(pairs, target),
        search=search,
    )
    templates, structure = trees.flatten(target)
    return structure.unflatten(
        sharding.match_sharding(jnp.array(leaf, template.dtype), template)
        for leaf, template in zip(jax.tree.leaves(converted), templates, strict=True)
    )


def _read_leaves(stored: Tree, weights: Tree, stack_ndim: int = 0) -> list[np.ndarray]:
    """The stored arrays in the order of `weights`."""
    arrays, leaves = read_source(stored).arrays, []
    for path, weight in trees.index_by_path(weights).items():
        array = arrays.get(normalize_path(path))
        if array is None or np.shape(array)[stack_ndim:] != weight.shape:
            raise ValueError(
                f"The stored quasi_newton state has {'no array' if array is None else array.shape} "
                f"for {trees.format_path(path)} of shape {weight.shape}: pass the params that it "
                "was saved with."
            )
        leaves.append(np.asarray(array))
    return leaves


def _convert_pairs(stored: dict[str, Any], target: QuasiNewtonState) -> CurvaturePairs:
    r_inverse, memory = np.asarray(stored["r_inverse"]), jax.tree.leaves(target.pairs)[0].shape[0]
    oldest_first = np.roll(np.arange(len(r_inverse)), -1 - int(stored["newest"]))
    order = oldest_first[np.diag(r_inverse)[oldest_first] != 0][-memory:]
    padding = (memory - len(order), 0)

    def reorder_pairs(array: np.ndarray) -> np.ndarray:
        return np.pad(array[order], [padding] + [(0, 0)] * (array.ndim - 1))

    def convert_stacks(stacks: Tree) -> Any:
        leaves = [jnp.asarray(reorder_pairs(x)) for x in _read_leaves(stacks, target.base, 1)]
        return jax.vmap(Packing(jax.tree.leaves(target.base)).pack_leaves)(leaves)

    return CurvaturePairs(
        steps=convert_stacks(stored["s"]),
        grad_changes=convert_stacks(stored["y"]),
        r_inverse=jnp.asarray(np.pad(r_inverse[np.ix_(order, order)], padding)),
        step_weights=jnp.asarray(reorder_pairs(np.asarray(stored["scale"] * stored["cos"]))),
        newest_index=jnp.asarray(memory - 1),
    )
