"""Reading only the exported weights of a checkpoint."""

import os
import sys
from typing import Any

import jax
import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.training import modes
from gsgd_optax.training.checkpoints import reading
from gsgd_optax.training.checkpoints.storage import CorruptCheckpointError, StepStore
from gsgd_optax.training.data.conversion import is_instance_of
from gsgd_optax.wrappers.accessors import eval_params

# For the trained weights, and for an NNX model's other variables: the prefixes of their names.
_TRAINED_PREFIXES = "params", "model_state[0]"
_EVAL_PREFIXES = "eval_params", "eval_model_state[0]"
_BEST_PREFIXES = "best.weights", "best.mutable[0]"


def load_params(directory: str | os.PathLike[str], like: Tree, best: bool, optimizer: Any) -> Tree:
    store = StepStore(directory)
    if is_instance_of(like, "flax.nnx", "Module"):
        nnx = sys.modules["flax.nnx"]
        graph, state = nnx.split(like)
        state = load_params(directory, state, best, optimizer)
        return modes.enter_evaluation_mode(nnx.merge(graph, state, copy=True))
    while True:
        steps = store.list_steps()
        try:
            return reading.read_latest_checkpoint(
                store, lambda x: _read_params(x, like, best, optimizer), verifies_arrays=False
            )
        except CorruptCheckpointError:
            if store.list_steps() == steps:  # Otherwise a running job has replaced the steps.
                raise


def _read_params(checkpoint: reading.Checkpoint, like: Tree, best: bool, optimizer: Any) -> Tree:
    metadata = checkpoint.metadata
    if best and not (metadata["best"] or metadata.get("is_best")):
        raise ValueError(f"{checkpoint.path} has no best_params: train with best_metric.")
    if not (best or checkpoint.is_current or optimizer):
        raise ValueError(
            f"{checkpoint.path} has format {metadata['gsgd_optax_format']}, which stores only the "
            "weights that training continues from: pass the run's optimizer as optimizer=."
        )
    prefixes = _BEST_PREFIXES if best and not metadata.get("is_best") else _EVAL_PREFIXES
    templates, indices = trees.index_by_path(like), {x: i for i, x in enumerate(metadata["arrays"])}
    default_sharding = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    paths, targets = {}, {}
    for trained_prefix, prefix in zip(_TRAINED_PREFIXES, prefixes, strict=True):
        for name, x in checkpoint.list_types(trained_prefix).items():
            suffix = name.removeprefix(trained_prefix)
            name = prefix + suffix if prefix + suffix in indices else name
            paths[name] = reading.parse_path(suffix.removesuffix(".value"))
            template = x if like is None else templates.get(tuple(map(str, paths[name])))
            if template is None or np.shape(template) != x.shape:
                found = "no such leaf" if template is None else f"shape {np.shape(template)}"
                raise ValueError(
                    f"The checkpoint has params{suffix} of shape {x.shape}, and like has {found}: "
                    "pass the model that was trained."
                )
            sharding = getattr(template, "sharding", None) or default_sharding
            targets[name] = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    arrays = checkpoint.read_arrays(targets)
    for name, x in arrays.items():
        is_checked = metadata.get("checksums") and x.is_fully_addressable and not trees.is_key(x)
        if is_checked and reading.compute_array_checksum(x) != metadata["checksums"][indices[name]]:
            raise CorruptCheckpointError(f"{checkpoint.path}: {name} does not match its checksum")

    def build_tree(arrays: dict[str, Any], fallback: Any) -> Tree:
        """Return `like` with `arrays`, and with `fallback(leaf)` at each other leaf."""
        if like is None:
            return reading.nest_arrays({paths[name]: x for name, x in arrays.items()})
        values = {tuple(map(str, paths[name])): x for name, x in arrays.items()}
        return jax.tree.map_with_path(lambda k, x: values.get(trees.get_path(k), fallback(x)), like)

    params = build_tree(arrays, lambda x: x)
    if not (best or checkpoint.is_current):
        trained = {name: x for name, x in arrays.items() if name.startswith("params")}
        opt_state = checkpoint.import_optimizer_state(
            optimizer, build_tree(trained, lambda _: None)
        )
        params = eval_params(params, opt_state)
    return modes.enter_evaluation_mode(params)
