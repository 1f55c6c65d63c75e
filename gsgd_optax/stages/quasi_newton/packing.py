"""Concatenating small weights, so that the compiled search does not grow with their number."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

Leaves: TypeAlias = list[jax.Array]

PACKED_SIZE_LIMIT = 2**14  # A larger weight keeps its shape and its sharding.


class Packing:
    """Maps between the weights and a shorter list, with one vector for each dtype of small ones."""

    def __init__(self, weights: Leaves) -> None:
        groups: dict[Any, list[int]] = {}
        for index, x in enumerate(weights):
            groups.setdefault(x.dtype.name if x.size <= PACKED_SIZE_LIMIT else index, []).append(
                index
            )
        self.groups, self.shapes = list(groups.values()), [x.shape for x in weights]

    def pack_leaves(self, leaves: Leaves) -> Leaves:
        return [self.pack_group(group, [leaves[index] for index in group]) for group in self.groups]

    def pack_group(self, group: list[int], leaves: Leaves) -> jax.Array:
        """One group's array, from leaves that broadcast to the shapes of its weights."""
        if len(group) == 1:
            return leaves[0]
        rows = zip(group, map(_replicate_array, leaves), strict=True)
        return jnp.concatenate([jnp.broadcast_to(x, self.shapes[i]).ravel() for i, x in rows])

    def unpack_leaves(self, packed: Leaves) -> Leaves:
        leaves: dict[int, jax.Array] = {}
        for group, array in zip(self.groups, packed, strict=True):
            if len(group) == 1:
                leaves[group[0]] = array
                continue
            parts = jax.lax.split(array, [int(np.prod(self.shapes[index])) for index in group])
            leaves |= {i: x.reshape(self.shapes[i]) for i, x in zip(group, parts, strict=True)}
        return [leaves[index] for index in range(len(leaves))]


def _replicate_array(x: jax.Array) -> jax.Array:
    """Explicit sharding rules cannot flatten or concatenate sharded axes."""
    mesh = jax.typeof(x).sharding.mesh
    return (
        jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec())) if mesh.explicit_axes else x
    )
