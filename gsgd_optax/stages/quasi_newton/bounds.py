"""Box constraints: reading `bounds=`, and the operations that respect it."""

from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gsgd_optax.extend import (
    Path,
    Tree,
    format_path,
    index_by_path,
    is_float,
    look_up_prefix,
    sum_tree,
)
from gsgd_optax.stages.quasi_newton.packing import Leaves, Packing

Bounds: TypeAlias = tuple[Tree, Tree]


class Box(NamedTuple):
    """The limits `(lower, upper)` of each weight, or None for a weight that has none."""

    limits: list[tuple[jax.Array, jax.Array] | None]

    def _map_bounded(self, function: Any, first: Leaves, *others: Leaves) -> Leaves:
        rows = zip(self.limits, first, *others, strict=True)
        return [
            leaves[0] if limit is None else function(*limit, *leaves) for limit, *leaves in rows
        ]

    def pack_limits(self, packing: Packing) -> "Box":
        def pack_group(group: list[int]) -> tuple[jax.Array, jax.Array] | None:
            limits = [self.limits[index] for index in group]
            if not any(limits):
                return None
            infinity = jnp.asarray(jnp.inf, next(filter(None, limits))[0].dtype)
            lower, upper = zip(*(pair or (-infinity, infinity) for pair in limits), strict=True)
            return packing.pack_group(group, list(lower)), packing.pack_group(group, list(upper))

        return Box(list(map(pack_group, packing.groups)))

    def project(self, x: Leaves) -> Leaves:
        return self._map_bounded(lambda lower, upper, x: jnp.clip(x, lower, upper), x)

    def contains(self, x: Leaves) -> jax.Array:
        rows = zip(self.limits, x, strict=True)
        outside = [(x < limit[0]) | (x > limit[1]) for limit, x in rows if limit is not None]
        return sum_tree(outside) == 0

    def project_gradient(self, g: Leaves, x: Leaves) -> Leaves:
        """x − project(x − g), without its cancellation."""
        return self._map_bounded(lambda lower, upper, g, x: jnp.clip(g, x - upper, x - lower), g, x)

    def zero_active(self, v: Leaves, x: Leaves, g: Leaves) -> Leaves:
        """Set `v` to 0 where `x` is at a bound and `-g` points out of the box."""

        def zero_leaf(lower: Any, upper: Any, v: Any, x: Any, g: Any) -> jax.Array:
            return jnp.where(((x <= lower) & (g > 0)) | ((x >= upper) & (g < 0)), 0, v)

        return self._map_bounded(zero_leaf, v, x, g)

    def zero_unmoved(self, y: Leaves, s: Leaves) -> Leaves:
        """Restrict a gradient change to the variables that the step `s` changed."""
        return self._map_bounded(lambda _lower, _upper, y, s: jnp.where(s == 0, 0, y), y, s)

    def snap(self, x: Leaves, s: Leaves) -> Leaves:
        """Move `x` onto each bound that it misses only by the rounding error of the step `s`."""

        def snap_leaf(lower: Any, upper: Any, x: Any, s: Any) -> jax.Array:
            error = 2 * jnp.finfo(s.dtype).eps * jnp.abs(s)
            return jnp.where(x - lower <= error, lower, jnp.where(upper - x <= error, upper, x))

        return self._map_bounded(snap_leaf, x, s)

    def compute_difference(self, x: Leaves, target: Leaves) -> Leaves:
        """m ≈ x − target, such that x − m is inside the box after rounding."""

        def correct_leaf(lower: Any, upper: Any, m: Any, x: Any) -> jax.Array:
            ulp = jnp.finfo(m.dtype).eps * jnp.abs(m)
            corrected = jnp.where(x - m > upper, m + ulp, jnp.where(x - m < lower, m - ulp, m))
            return jnp.where(lower <= upper, corrected, jnp.nan)  # Traced bounds cannot raise.

        return self._map_bounded(correct_leaf, optax.tree.sub(x, target), x)


def check_bounds(bounds: Any) -> None:
    """Raise for the errors that do not depend on the params."""
    if bounds is None:
        return
    if not isinstance(bounds, tuple) or len(bounds) != 2:
        raise TypeError(
            f"bounds must be a tuple (lower, upper) of scalars or pytrees, got {bounds!r}. Convert "
            "SciPy's list of (min, max) pairs with tuple(np.transpose(pairs))."
        )
    lowers, uppers = (index_by_path(side, lambda x: x is None) for side in bounds)
    for path in lowers.keys() & uppers.keys():
        _check_order(path, lowers[path], uppers[path])


def _check_order(path: Path, lower: Any, upper: Any) -> None:
    if isinstance(lower, jax.core.Tracer) or isinstance(upper, jax.core.Tracer):
        return
    lower, upper = np.broadcast_arrays(
        -np.inf if lower is None else lower, np.inf if upper is None else upper
    )
    is_empty = ~(lower <= upper) | (lower == np.inf) | (upper == -np.inf)
    if is_empty.any():
        raise ValueError(
            f"bounds admit no finite value at {format_path(path)}: got "
            f"lower={lower[is_empty][0]} and upper={upper[is_empty][0]}. Pass "
            "bounds=(lower, upper) with lower <= upper, and -inf or inf for no limit."
        )


def _index_limits(side: Tree, params: Tree) -> dict[Path, Any]:
    """The entries of one side by path. A list at the path of a weight is an array."""
    nodes = index_by_path(side, lambda node: isinstance(node, list))
    array_paths = nodes.keys() & index_by_path(params).keys()
    arrays = {path: nodes[path] for path in array_paths if isinstance(nodes[path], list)}
    with jax.ensure_compile_time_eval():
        arrays = {path: jnp.array(entries, float) for path, entries in arrays.items()}
    return index_by_path(side, lambda x: x is None) | arrays


def _find_limit(entries: dict[Path, Any], side: str, path: Path, weight: Any) -> Any:
    found = look_up_prefix(entries, path)
    if not found:
        raise ValueError(
            f"The {side} bound has no entry for {format_path(path)}, got entries for "
            f"{[format_path(key) for key in entries]}. Pass a scalar, or a pytree like "
            "params with a scalar, an array or None for each leaf or subtree."
        )
    shape, weight_shape = np.shape(found[0]), np.shape(weight)
    pairs = zip(shape[::-1], weight_shape[::-1], strict=False)
    if len(shape) > len(weight_shape) or any(size not in (1, other) for size, other in pairs):
        raise ValueError(
            f"The {side} bound of {format_path(path)} must broadcast to the weight's shape "
            f"{weight_shape}, got shape {shape}."
        )
    return found[0]


def make_box(bounds: Bounds | None, params: Tree) -> Box:
    """Match `bounds` to the weights by path, so that it also works inside a partition."""
    lowers, uppers = (_index_limits(side, params) for side in bounds or (None, None))

    def make_limits(path: Path, weight: Any) -> tuple[jax.Array, jax.Array] | None:
        lower = _find_limit(lowers, "lower", path, weight)
        upper = _find_limit(uppers, "upper", path, weight)
        if lower is None and upper is None:
            return None
        _check_order(path, lower, upper)
        dtype = jnp.result_type(weight)
        if dtype not in (jnp.float32, jnp.float64):
            raise TypeError(
                f"bounds need float32 or float64 weights, got {dtype} at "
                f"{format_path(path)}. Cast that weight, or set both of its bounds to None."
            )
        return (
            jnp.asarray(-jnp.inf if lower is None else lower, dtype),
            jnp.asarray(jnp.inf if upper is None else upper, dtype),
        )

    leaves = index_by_path(params).items()
    return Box([make_limits(path, leaf) for path, leaf in leaves if is_float(leaf)])
