"""Placement and copying of a run's arrays."""

import contextlib
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gsgd_optax.core.trees import Tree, is_key


def resolve_mesh(mesh: Mesh | None, arrays: Tree) -> Mesh | None:
    """Return `mesh`, or that of `arrays`, with automatic axes so that any loss runs unchanged."""
    if mesh is None:
        shardings = (leaf.sharding for leaf in jax.tree.leaves(arrays))
        meshes = (s.mesh for s in shardings if isinstance(s, NamedSharding) and s.num_devices > 1)
        mesh = next((m for m in meshes if isinstance(m, Mesh)), None)
    elif not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh, got {mesh!r}")
    return None if mesh is None else Mesh(mesh.devices, mesh.axis_names)


def use_mesh(mesh: Mesh | None) -> Any:
    return contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)


def is_multi_process(mesh: Mesh | None) -> bool:
    return mesh is not None and mesh.is_multi_process


def put_on_mesh(mesh: Mesh | None, tree: Tree) -> Tree:
    """Replicate each array over the mesh, unless it is already sharded over such a mesh."""
    if mesh is None:
        return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), tree)

    def put_leaf(x: Any) -> jax.Array:
        if is_key(x):
            data = put_leaf(jax.random.key_data(x))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        if mesh.is_multi_process and getattr(x, "is_fully_addressable", False):
            x = np.asarray(x)  # Only a host array can be distributed to other processes.
        current = getattr(x, "sharding", None)
        is_sharded = isinstance(current, NamedSharding) and current.mesh.shape == mesh.shape
        spec = x.sharding.spec if is_sharded else PartitionSpec()
        return jax.device_put(x, NamedSharding(mesh, spec))

    return jax.tree.map(put_leaf, tree)


def replicate_host_array(mesh: Mesh | None, x: np.ndarray) -> jax.Array:
    """Unlike `put_on_mesh`, this does not compare the processes' values, which fails on NaN."""
    if mesh is None:
        return jax.device_put(x)
    return jax.make_array_from_callback(
        x.shape, NamedSharding(mesh, PartitionSpec()), x.__getitem__
    )


def get_batch_sharding(mesh: Mesh, shape: tuple[int, ...], axis: int = 0) -> NamedSharding:
    """Split `axis` over the mesh's first axis, or replicate if it is absent or does not divide."""
    name = mesh.axis_names[0]
    is_divisible = len(shape) > axis and shape[axis] % mesh.shape[name] == 0
    return NamedSharding(mesh, PartitionSpec(*([None] * axis + [name] if is_divisible else [])))


def copy_arrays(tree: Tree) -> Tree:
    """Return a copy that stays valid when the original is donated, and vice versa."""
    return jax.tree.map(
        lambda x: jax.device_put(x, x.sharding if x.committed else None, may_alias=False), tree
    )


def count_bytes(tree: Tree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def gather_from_processes(values: list[int]) -> np.ndarray:
    """Return a row of `values` for each process."""
    if jax.process_count() == 1:
        return np.array([values])
    with jax.set_mesh(None):
        return multihost_utils.process_allgather(np.array(values, np.int32))


def compute_max_over_processes(mesh: Mesh | None, values: list[int]) -> list[int]:
    """Return the elementwise maximum of `values` over all processes of the mesh."""
    return gather_from_processes(values).max(0).tolist() if is_multi_process(mesh) else values


def get_array_types(tree: Tree) -> Tree:
    """Return each array's shape, dtype and sharding, without a reference to its buffer."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)


def put_like(mesh: Mesh | None, tree: Tree, types: Tree) -> Tree:
    """Return the leaves of `tree` with the structure and shardings of `types`."""
    leaves = put_on_mesh(mesh, jax.tree.leaves(tree))
    if mesh is not None:
        leaves = jax.device_put(leaves, [x.sharding for x in jax.tree.leaves(types)])
    return jax.tree.unflatten(jax.tree.structure(types), leaves)
