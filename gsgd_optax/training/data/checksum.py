"""A checksum of arrays that is the same on any backend."""

import zlib
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.training.data.conversion import convert_to_numpy, get_device_dtype

DATA_SAMPLE_BYTES = 256 * 2**20


def compute_checksum(tree: Tree, max_bytes: int | None = 2**20) -> int:
    """Return a 31-bit checksum of the arrays. Of a larger one, `max_bytes` of rows are read."""
    checksum = 0
    for leaf in jax.tree.leaves(tree):
        x: Any = leaf if isinstance(leaf, jax.Array) else convert_to_numpy("array", leaf)
        x = jax.random.key_data(x) if trees.is_key(x) else x
        dtype = get_device_dtype(x.dtype)
        stride = -(-x.size * dtype.itemsize // max_bytes) if max_bytes else 1
        x = x[::stride] if stride > 1 else x
        if isinstance(x, jax.Array) and not x.is_fully_addressable:
            with jax.set_mesh(None):
                x = multihost_utils.process_allgather(x, tiled=True)
        checksum = zlib.crc32(np.asarray(x, dtype).ravel().view(np.uint8).data, checksum)
    return checksum >> 1
