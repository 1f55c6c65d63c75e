"""Recognizing whether a checkpoint is of the same data, frozen arrays, loss and optimizer."""

import functools
import importlib.metadata
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gsgd_optax.core.trees import Tree
from gsgd_optax.precision.master_weights import master_weights
from gsgd_optax.training import optimizer_state, probes, sharding
from gsgd_optax.training.array_names import describe_arrays, name_arrays, parse_type
from gsgd_optax.training.checkpoints.reading import Checkpoint, logger
from gsgd_optax.training.compilation import CompiledFunction
from gsgd_optax.training.data.checksum import compute_checksum
from gsgd_optax.training.data.chunk import BatchSource
from gsgd_optax.training.model import Variables
from gsgd_optax.training.objective import Objective

_DESCRIPTIONS = {
    "data": "the values of data differ",
    "frozen_params": "the arrays of params that are not trained differ",
    "loss": "loss_fn, or a value that it closes over, differs",
    "optimizer": "the optimizer or its hyperparameters differ",
}
_MAX_STORED_BATCH_BYTES = 4 * 2**20
_MAX_PERTURBED_SIZE = 2**14  # Noise on larger arrays would cost more than the loss, at every save.


class RunIdentity:
    """What a checkpoint records about the call that wrote it.

    Attributes:
        stored_batch: The arrays of the first batch by name, unless it is too large to store.
        fingerprints: All that is compared, except the loss, which depends on the weights.
    """

    def __init__(
        self,
        directory: str,
        objective: Objective,
        source: BatchSource,
        optimizer: Any,
        allow_changes: Collection[str],
    ) -> None:
        if isinstance(allow_changes, str) or not set(allow_changes) <= set(_DESCRIPTIONS):
            raise ValueError(
                f"allow_changes must be a list of names from {list(_DESCRIPTIONS)}, got "
                f"{allow_changes!r}"
            )
        self._directory, self._source, self._allow_changes = directory, source, allow_changes
        self._probe_loss = probes.make_loss_probe(objective, _perturb_weights)
        self._tolerated_changes: list[str] = []
        (self._batch,) = source.get_first_batches(1)
        is_small = sharding.count_bytes(self._batch) <= _MAX_STORED_BATCH_BYTES
        self.stored_batch = name_arrays({"batch": self._batch}) if is_small else {}
        self.fingerprints: dict[str, Any] = {
            "data": source.compute_checksum(),
            "frozen_params": compute_checksum(objective.model.frozen),
            "optimizer": _hash_optimizer(optimizer, objective.variables_type.weights),
            "batch": compute_checksum(self._batch),
            "batch_types": describe_arrays(self.stored_batch),
            "libraries": _describe_libraries(),
            "devices": [jax.default_backend(), source.mesh and source.mesh.size],
        }

    def start_loss(self, variables: Variables) -> jax.Array:
        """Start computing the loss that a checkpoint of `variables` stores."""
        return self._probe_loss(variables, self._batch)[0]

    def check_checkpoint(self, checkpoint: Checkpoint, variables: Variables) -> list[str]:
        """Return the names of what differs, or raise if the run must not continue with that."""
        stored, passed = checkpoint.metadata["fingerprints"], self.fingerprints
        names = ["data", "frozen_params"]
        if stored.get("libraries") == passed["libraries"]:
            names.append("optimizer")
        else:  # Another version may lower the same optimizer to another program.
            message = "Other library versions wrote %s, so its optimizer cannot be compared."
            logger.warning(message, checkpoint.path)
        changes = [name for name in names if stored.get(name, passed[name]) != passed[name]]
        # Frozen arrays change the loss too, so nothing could be concluded about loss_fn.
        is_comparable = "loss" in stored and "frozen_params" not in changes
        if is_comparable and not self._has_same_loss(checkpoint, variables):
            changes.append("loss")

        unexpected = [name for name in changes if name not in self._allow_changes]
        if "data" in unexpected and not self._source.is_reproducible():
            unexpected.remove("data")
        # New hyperparameters are common, and an iterator may have no seed.
        tolerated = ["optimizer"] + ["data"] * (self._source.iterator is not None)
        if refused := [name for name in unexpected if name not in tolerated]:
            raise self._make_mismatch_error(refused)
        self._tolerated_changes = unexpected
        return changes

    def report_changes(self, is_complete: bool) -> None:
        """Log the changes that training continues with. If no step remains, raise instead."""
        if self._tolerated_changes and is_complete:
            prefix = "the stored run is complete, but "
            raise self._make_mismatch_error(self._tolerated_changes, prefix)
        for name in self._tolerated_changes:
            logger.warning("Resuming from %s, although %s.", self._directory, _DESCRIPTIONS[name])

    def _make_mismatch_error(self, changes: list[str], prefix: str = "") -> ValueError:
        causes = "; ".join(_DESCRIPTIONS[name] for name in changes)
        return ValueError(
            f"Checkpoint mismatch in {self._directory}: {prefix}{causes}. Choose another "
            f"checkpoint_dir, or pass allow_changes={changes} to continue from the stored weights."
        )

    def _has_same_loss(self, checkpoint: Checkpoint, variables: Variables) -> bool:
        """Compare the loss near the stored weights, on the batch that the stored run evaluated."""
        stored, passed, batch = checkpoint.metadata["fingerprints"], self.fingerprints, self._batch
        if any(stored[name] != passed[name] for name in ("batch", "batch_types")):
            if not stored["batch_types"]:
                return True
            if stored["batch_types"].keys() != name_arrays({"batch": batch}).keys():
                return False
            replicated = sharding.replicate_host_array(self._source.mesh, np.zeros(0)).sharding
            types = {name: parse_type(x, replicated) for name, x in stored["batch_types"].items()}
            batch = checkpoint.read_tree(types, batch)
        # Other kernels round differently, which 16-bit arithmetic amplifies.
        is_exact = all(stored[name] == passed[name] for name in ("libraries", "devices"))
        tolerance = 1e-4 if is_exact and jax.default_backend() == "cpu" else 1e-2
        loss = float(self._probe_loss(variables, batch)[0])
        return np.allclose(loss, stored["loss"], tolerance, 0, equal_nan=True)


def _perturb_weights(x: jax.Array) -> jax.Array:
    """Shrink each value by up to 1%, and raise 0 by up to 0.01, so that no sign changes."""
    if x.size > _MAX_PERTURBED_SIZE:
        return x
    return x - (1 - probes.make_noise(x)) / 100 * jnp.where(x == 0, -1, x)


def _hash_optimizer(optimizer: Any, weights_type: Tree) -> str:
    """Its updates would not do: a schedule is often 0 at both the first and the last step."""

    def compute_first_updates(weights: Tree, grads: Tree) -> Any:
        opt_state = master_weights(optimizer).init(weights)
        return optimizer_state.compute_probe_updates(optimizer, weights, grads, opt_state)

    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), weights_type)
    with jax.set_mesh(None):
        program = CompiledFunction("optimizer", compute_first_updates).lower_program(types, types)
    return f"{program.digest} {compute_checksum(program.constants)}"


@functools.cache
def _describe_libraries() -> list[str]:
    names = "jax", "optax", "flax", "equinox", "gsgd-optax"
    installed = (found for name in names for found in importlib.metadata.distributions(name=name))
    return [jax.default_backend(), *(f"{found.name} {found.version}" for found in installed)]
