"""Recognizing whether a checkpoint is of the same data, frozen arrays, loss and optimizer."""

import functools
import importlib.metadata
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.precision.master_weights import master_weights
from gsgd_optax.training import optimizer_state, probes, run_state, sharding
from gsgd_optax.training.checkpoints.reading import Checkpoint, logger, parse_type
from gsgd_optax.training.compilation import CompiledFunction
from gsgd_optax.training.data.checksum import compute_checksum
from gsgd_optax.training.model import Variables
from gsgd_optax.training.task import Task

DESCRIPTIONS = {
    "data": "the values of data differ",
    "frozen_params": "the arrays of params that are not trained differ",
    "loss": "loss_fn, or a value that it closes over, differs",
    "optimizer": "the optimizer or its hyperparameters differ",
}
_MAX_STORED_BATCH_BYTES = 4 * 2**20
_MAX_NOISY_SIZE = 2**14  # Noise on larger arrays would cost more than the loss, at every save.
_NOISE_SCALES = np.array([0, 0.01], np.float32)


class RunIdentity:
    """What a checkpoint records about the call that wrote it.

    Attributes:
        stored_batch: The arrays of the first batch by name, unless it is too large to store.
    """

    def __init__(self, task: Task, optimizer: Any, allow_changes: Collection[str]) -> None:
        if isinstance(allow_changes, str) or not set(allow_changes) <= set(DESCRIPTIONS):
            raise ValueError(
                f"allow_changes must be a list of names from {list(DESCRIPTIONS)}, got "
                f"{allow_changes!r}"
            )
        self._task, self._optimizer, self._allow_changes = task, optimizer, allow_changes
        self._probe_loss = probes.make_loss_probe(task, _MAX_NOISY_SIZE)
        (self._batch,) = task.source.get_first_batches(1)
        is_small = sharding.count_bytes(self._batch) <= _MAX_STORED_BATCH_BYTES
        self.stored_batch = run_state.name_arrays({"batch": self._batch}) if is_small else {}

    @functools.cached_property
    def _fingerprints(self) -> dict[str, Any]:
        return {
            "data": self._task.source.compute_checksum(),
            "frozen_params": compute_checksum(self._task.frozen),
            "optimizer": _hash_optimizer(self._optimizer, self._task.variables_type.weights),
            "batch": compute_checksum(self._batch),
            "batch_types": run_state.describe_arrays(self.stored_batch),
            "libraries": _describe_libraries(),
            "devices": [jax.default_backend(), self._task.mesh and self._task.mesh.size],
        }

    def describe_run(self, variables: Variables) -> dict[str, Any]:
        return self._fingerprints | {"loss": self._compute_losses(variables, self._batch).tolist()}

    def find_changes(self, checkpoint: Checkpoint, variables: Variables) -> dict[str, bool]:
        """For each name in `DESCRIPTIONS` that differs, return whether `allow_changes` has it."""
        stored, passed = checkpoint.metadata["fingerprints"], self._fingerprints
        names = ["data", "frozen_params"]
        if stored.get("libraries") == passed["libraries"]:
            names.append("optimizer")
        else:  # Another version may lower the same optimizer to another program.
            message = "Other library versions wrote %s, so its optimizer cannot be compared."
            logger.warning(message, checkpoint.path)
        changes = [name for name in names if stored.get(name, passed[name]) != passed[name]]
        if "loss" in stored and not self._has_same_loss(checkpoint, variables, changes):
            changes.append("loss")
        return {name: name in self._allow_changes for name in changes}

    def _has_same_loss(self, checkpoint: Checkpoint, variables: Variables, changes: Any) -> bool:
        """Compare the loss at the stored weights, on the batch that the stored run evaluated."""
        stored, passed, batch = checkpoint.metadata["fingerprints"], self._fingerprints, self._batch
        if "frozen_params" in changes:
            return True  # They change the loss, so nothing can be concluded about loss_fn.
        if any(stored[name] != passed[name] for name in ("batch", "batch_types")):
            if not stored["batch_types"]:
                return True
            if stored["batch_types"].keys() != run_state.name_arrays({"batch": batch}).keys():
                return False
            arrays = checkpoint.read_arrays(
                {n: parse_type(x) for n, x in stored["batch_types"].items()}
            )
            batch = trees.flatten(batch)[1].unflatten(arrays.values())
            batch = sharding.put_on_mesh(self._task.mesh, batch)
        # Other kernels round differently, which 16-bit arithmetic amplifies.
        is_exact = all(stored[name] == passed[name] for name in ("libraries", "devices"))
        tolerance = 1e-4 if is_exact and jax.default_backend() == "cpu" else 1e-2
        expected = np.array(stored["loss"])
        floor = tolerance * 1e-2 * np.max(abs(expected), initial=0, where=np.isfinite(expected))
        losses = self._compute_losses(variables, batch)
        return np.allclose(losses, expected, tolerance, floor, equal_nan=True)

    def _compute_losses(self, variables: Variables, batch: Tree) -> np.ndarray:
        return np.array([float(self._probe_loss(variables, batch, x)[0]) for x in _NOISE_SCALES])


def _hash_optimizer(optimizer: Any, weights_type: Tree) -> str:
    """Its updates would not do: a schedule is often 0 at both the first and the last step."""

    def compute_first_updates(weights: Tree, grads: Tree) -> Any:
        opt_state = master_weights(optimizer).init(weights)
        return optimizer_state.compute_probe_updates(optimizer, weights, grads, opt_state)

    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), weights_type)
    with jax.set_mesh(None):
        function = CompiledFunction("optimizer", compute_first_updates, None)
        program, constants, *_ = function.lower(types, types)
    return f"{program.digest} {compute_checksum(constants)}"


@functools.cache
def _describe_libraries() -> list[str]:
    names = "jax", "optax", "flax", "equinox", "gsgd-optax"
    installed = (found for name in names for found in importlib.metadata.distributions(name=name))
    return [jax.default_backend(), *(f"{found.name} {found.version}" for found in installed)]
