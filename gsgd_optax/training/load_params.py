"""`load_params`: the weights of a checkpoint, without the code that trained them."""

import os
import sys
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.training import modes
from gsgd_optax.training.array_names import nest_arrays, parse_path
from gsgd_optax.training.data.conversion import is_instance_of
from gsgd_optax.wrappers.accessors import eval_params

if TYPE_CHECKING:
    from gsgd_optax.training.checkpoints.reading import Checkpoint

# For the trained weights, and for an NNX model's other variables: the prefixes of their names.
_TRAINED_PREFIXES = "params", "model_state[0]"
_EVAL_PREFIXES = "eval_params", "eval_model_state[0]"
_BEST_PREFIXES = "best.weights", "best.mutable[0]"


def load_params(
    directory: str | os.PathLike[str],
    like: Tree = None,
    *,
    best: bool = False,
    optimizer: Any = None,
) -> Tree:
    """Load the trained weights $W$ from the latest checkpoint that `fit` saved in `directory`.

    They equal `result.params` at that checkpoint. You need no optimizer and no training code, and
    the run may still be training.

    Args:
        directory: The `checkpoint_dir` of the run.
        like: The model or pytree that was trained, as a template. The result has its type, dtypes
            and sharding, and is in evaluation mode. Its trained arrays may be abstract. Frozen
            weights are not in a checkpoint, so they are taken from it. Without `like`, the result
            is nested dicts of arrays.
        best: Whether to return the run's `best_params` instead of its latest weights.
        optimizer: The run's optimizer. Only a checkpoint from version 0.2.0 or earlier needs it.

    Examples:
        >>> import tempfile
        >>> directory, params = tempfile.TemporaryDirectory(), {"w": jnp.zeros(())}
        >>> loss = lambda params, x: jnp.mean((params["w"] - x) ** 2)
        >>> options = {"epochs": 1, "checkpoint_dir": directory.name}
        >>> result = gx.fit(loss, params, jnp.ones(4), gx.sgd(0.5), **options)
        >>> print(gx.load_params(directory.name)["w"])
        1.0
        >>> directory.cleanup()
    """
    from gsgd_optax.training.checkpoints.reading import read_without_lock

    if is_instance_of(like, "flax.nnx", "Module"):
        nnx = sys.modules["flax.nnx"]
        graph, state = nnx.split(like)
        state = load_params(directory, state, best=best, optimizer=optimizer)
        return modes.enter_evaluation_mode(nnx.merge(graph, state, copy=True))
    params = read_without_lock(directory, lambda x: _read_params(x, like, best, optimizer))
    return modes.enter_evaluation_mode(params)


def _read_params(checkpoint: "Checkpoint", like: Tree, best: bool, optimizer: Any) -> Tree:
    metadata = checkpoint.metadata
    if best and not (metadata["best"] or metadata.get("is_best")):
        raise ValueError(f"{checkpoint.path} has no best_params: train with best_metric.")
    if not (best or checkpoint.is_current or optimizer):
        raise ValueError(
            f"{checkpoint.path} has format {metadata['gsgd_optax_format']}, which stores only the "
            "weights that training continues from: pass the run's optimizer as optimizer=."
        )
    prefixes = _BEST_PREFIXES if best and not metadata.get("is_best") else _EVAL_PREFIXES
    templates, stored_names = trees.index_by_path(like), set(metadata["arrays"])
    paths, targets = {}, {}
    for trained_prefix, prefix in zip(_TRAINED_PREFIXES, prefixes, strict=True):
        for name, x in checkpoint.list_types(trained_prefix).items():
            suffix = name.removeprefix(trained_prefix)
            name = prefix + suffix if prefix + suffix in stored_names else name
            paths[name] = parse_path(suffix.removesuffix(".value"))
            path = tuple(map(str, paths[name]))
            template = x if like is None else templates.get(path)
            if template is None or np.shape(template) != x.shape:
                found = "no such leaf" if template is None else f"shape {np.shape(template)}"
                raise ValueError(
                    f"The checkpoint has {trees.format_path(path)} of shape {x.shape}, and like "
                    f"has {found}: pass the model that was trained."
                )
            targets[name] = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_get_sharding(template))

    arrays = checkpoint.read_arrays(targets)

    def build_tree(arrays: dict[str, Any], fallback: Any) -> Tree:
        """Return `like` with `arrays`, and with `fallback(leaf)` at each other leaf."""
        if like is None:
            return nest_arrays({paths[name]: x for name, x in arrays.items()})
        values = {tuple(map(str, paths[name])): x for name, x in arrays.items()}
        return jax.tree.map_with_path(lambda k, x: values.get(trees.get_path(k), fallback(x)), like)

    params = build_tree(arrays, lambda x: x)
    if not (best or checkpoint.is_current):
        trained = {name: x for name, x in arrays.items() if name.startswith("params")}
        opt_state = checkpoint.import_optimizer_state(
            optimizer, build_tree(trained, lambda _: None)
        )
        params = eval_params(params, opt_state)
    return params if like is None else jax.tree.map(_cast_to_template, params, like)


def _cast_to_template(x: Any, template: Any) -> Any:
    is_float_array = isinstance(x, jax.Array) and trees.is_float(x) and trees.is_float(template)
    return x.astype(jnp.result_type(template)) if is_float_array else x


def _get_sharding(template: Any) -> jax.sharding.Sharding:
    """The template's sharding on real devices. `nnx.eval_shape` leaves its mesh abstract."""
    sharding = getattr(template, "sharding", None)
    mesh = getattr(sharding, "mesh", None)
    if sharding is None or (mesh is not None and mesh.empty):
        return jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    if not isinstance(mesh, jax.sharding.AbstractMesh):
        return sharding
    if jax.sharding.get_mesh().shape != mesh.shape:
        raise ValueError(
            f"like is sharded over an abstract mesh {dict(mesh.shape)}, which has no devices: call "
            "load_params inside jax.set_mesh(mesh)."
        )
    return jax.NamedSharding(jax.sharding.get_mesh(), sharding.spec)
