"""Conversion of user arrays to NumPy, with checks that no value is changed silently."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gsgd_optax.core import trees

# A float64 column whose relative span is below this is a constant plus rounding error.
_ROUNDING_ERROR_SPAN = 1e-13
_SAMPLED_ROW_COUNT = 256


def is_instance_of(value: Any, module_name: str, class_name: str) -> bool:
    """`isinstance` for a class of an optional library, without importing that library."""
    module = sys.modules.get(module_name)
    return module is not None and isinstance(value, getattr(module, class_name))


@functools.lru_cache(maxsize=1024)  # A stream may need the names for each batch.
def format_leaf_name(keys: jax.tree_util.KeyPath) -> str:
    return f"data at {trees.format_path(trees.get_path(keys))}"


def is_frame(node: Any) -> bool:
    return hasattr(node, "columns") and hasattr(node, "__array__")


def expand_columns(node: Any) -> Any:
    """Convert a table that is not a pytree into a dict of columns, and return all else as it is."""
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, np.ndarray) and node.dtype.names:
        return {name: expand_columns(node[name]) for name in node.dtype.names}
    return {name: node[name] for name in node.columns} if is_frame(node) else node


def convert_to_numpy(name: str, value: Any) -> np.ndarray:
    """Return `value` as a numeric array, without a copy where possible."""
    if type(value) is not np.ndarray:
        if is_instance_of(value, "torch", "Tensor"):
            tensor = value.detach().cpu()
            if str(tensor.dtype) == "torch.bfloat16":
                return tensor.float().numpy().astype(jnp.bfloat16)
            return tensor.numpy()
        if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
            raise ValueError(
                f"{name} is a masked array with {np.ma.count_masked(value)} masked values, which "
                "JAX would read as data. Drop those rows, or pass x.filled(0) and x.mask as two "
                "arrays and apply the mask in loss_fn."
            )
        value = np.asarray(value)
    if value.dtype.kind in "OSUMm":
        raise ValueError(f"{name} has dtype {value.dtype}: convert it to numbers, or remove it.")
    return value


def get_device_dtype(dtype: Any) -> np.dtype:
    """Return the dtype in which JAX holds a NumPy array of `dtype`."""
    return jax.dtypes.canonicalize_dtype(dtype if dtype.isnative else dtype.newbyteorder("="))


def overflows_on_device(array: np.ndarray) -> bool:
    """Whether an integer array has values outside the range of its device dtype."""
    dtype = get_device_dtype(array.dtype)
    if array.dtype.kind not in "iu" or dtype.itemsize == array.dtype.itemsize:
        return False
    return bool((array.astype(dtype) != array).any())


def cast_to_device_dtype(name: str, array: np.ndarray, copy: bool = False) -> np.ndarray:
    dtype = get_device_dtype(array.dtype)
    if dtype != array.dtype and overflows_on_device(array):
        raise ValueError(
            f"{name} has {array.dtype} values that do not fit {dtype}, such as "
            f"{array[array.astype(dtype) != array][0]}: subtract an offset, convert them to "
            "float, or enable jax_enable_x64."
        )
    return array.astype(dtype, copy=copy)


def check_resolution(name: str, array: np.ndarray) -> None:
    """Raise if a float64 column varies only below the resolution of its device dtype."""
    dtype = get_device_dtype(array.dtype)
    if array.dtype.kind != "f" or dtype.itemsize == array.dtype.itemsize or array.size == 0:
        return

    def measure_columns(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The span, the largest magnitude and the resolution at that magnitude."""
        low, high = np.fmin.reduce(rows), np.fmax.reduce(rows)
        magnitude = np.maximum(abs(low), abs(high))
        return high - low, magnitude, magnitude * np.finfo(dtype).eps / 2

    with np.errstate(invalid="ignore", over="ignore"):
        # A sample of rows clears most data without a pass over a large memory map.
        span, magnitude, resolution = measure_columns(
            array[:: len(array) // _SAMPLED_ROW_COUNT + 1]
        )
        if not np.any((span <= 2 * resolution) & (magnitude > 0)):
            return
        span, magnitude, _ = measure_columns(array)
        becomes_constant = (span > _ROUNDING_ERROR_SPAN * magnitude) & (
            (span < np.spacing(magnitude.astype(dtype))) & (magnitude > np.finfo(dtype).tiny)
        )
    if np.any(becomes_constant):
        column = tuple(np.argwhere(np.atleast_1d(becomes_constant))[0].tolist())[: array.ndim - 1]
        raise ValueError(
            f"{name}{f', column {list(column)},' if column else ''} spans {span[column]:.3g} near "
            f"{magnitude[column]:.3g}, which is below the resolution of {dtype}, so it would "
            "become constant. Subtract its mean first, or enable jax_enable_x64."
        )
