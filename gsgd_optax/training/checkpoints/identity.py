"""Detection of a checkpoint that another data set, loss or optimizer produced."""

import dataclasses
import functools
import importlib.metadata
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax

from gsgd_optax.training import fingerprint, optimizer_state
from gsgd_optax.training.data.stream_source import StreamSource
from gsgd_optax.training.model import Variables
from gsgd_optax.training.task import Task, trace_loss

_DESCRIPTIONS = {
    "data": "the values of data differ",
    "frozen_params": "the arrays of params that are not trained differ",
    "loss": "loss_fn, or a value that it closes over, differs",
    "optimizer": "the optimizer's update rule differs",
}


@dataclasses.dataclass
class RunIdentity:
    """Fingerprints of what a call trains. The values of hyperparameters are not part of them."""

    task: Task
    variables_type: Variables
    optimizer: Any
    allow_changes: Collection[str]

    def __post_init__(self) -> None:
        if isinstance(self.allow_changes, str) or not set(self.allow_changes) <= set(_DESCRIPTIONS):
            raise ValueError(
                f"allow_changes must be a list of names from {list(_DESCRIPTIONS)}, got "
                f"{self.allow_changes!r}"
            )
        labels = optimizer_state.label_updates(
            self.optimizer, self.variables_type.weights, fingerprint.CONSTANT
        )
        shapes = [list(x.shape) for x in jax.tree.leaves(self.task.source.get_batch_type())]
        self.fingerprints = {
            "data": self.task.source.compute_checksum(),
            "frozen_params": fingerprint.compute_checksum(
                self.task.frozen, fingerprint.CONSTANT_SAMPLE_BYTES
            ),
            "loss": self._fingerprint_loss(shapes),
            "optimizer": fingerprint.combine_labels(*jax.tree.leaves(labels)),
            "batch_shapes": shapes,
            "libraries": _describe_libraries(),
            "source_code": _fingerprint_source_code(),
        }

    def check_matches(self, stored: dict[str, Any], directory: Path) -> None:
        passed = dict(self.fingerprints)
        if stored["batch_shapes"] != passed["batch_shapes"]:  # As when batches are padded.
            passed["loss"] = self._fingerprint_loss(stored["batch_shapes"])
        ignored = set(self.allow_changes)
        # Another version may trace the same function to other operations.
        if stored["libraries"] != passed["libraries"]:
            ignored |= {"loss", "optimizer"}
        if stored["source_code"] != passed["source_code"]:
            ignored.add("optimizer")
        changed = [n for n in _DESCRIPTIONS if n not in ignored and stored[n] != passed[n]]
        source = self.task.source
        if "data" in changed and isinstance(source, StreamSource) and not source.is_reproducible():
            changed.remove("data")
        if changed:
            causes = "; ".join(_DESCRIPTIONS[name] for name in changed)
            raise ValueError(
                f"Checkpoint mismatch in {directory}: {causes}. "
                f"Choose another checkpoint_dir, or pass allow_changes={changed} to continue from "
                "the stored weights."
            )

    def _fingerprint_loss(self, shapes: list[list[int]]) -> str | None:
        leaves, structure = jax.tree.flatten(self.task.source.get_batch_type())
        if list(map(len, shapes)) != [x.ndim for x in leaves]:
            return None
        types = [
            jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in zip(shapes, leaves, strict=True)
        ]
        batch_type = jax.tree.unflatten(structure, types)
        jaxpr = trace_loss(self.task.model, self.variables_type, self.task.frozen, batch_type)
        inputs = [f"input {index}" for index in range(len(jaxpr.in_avals))]
        return fingerprint.label_outputs(jaxpr, inputs, uses_constants=True)[0]


@functools.cache
def _describe_libraries() -> list[str]:
    names = ("jax", "optax", "flax", "equinox")
    installed = (found for name in names for found in importlib.metadata.distributions(name=name))
    return [jax.default_backend(), *(f"{found.name} {found.version}" for found in installed)]


@functools.cache
def _fingerprint_source_code() -> int:
    """A checkout keeps its version number while its optimizers' code changes."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return zlib.crc32(b"".join(file.read_bytes() for file in files))
