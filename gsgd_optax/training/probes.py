"""Numerical checks of what a loss function computes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.training.compilation import CompiledFunction
from gsgd_optax.training.data.chunk import count_samples
from gsgd_optax.training.model import FrozenArrays, Variables
from gsgd_optax.training.task import Task

_MAX_CHECKED_BATCH_COUNT = 4
_NOISE_SCALE = np.float32(0.05)


def make_loss_probe(
    task: Task, max_noisy_size: float = math.inf
) -> Callable[[Variables, Tree, Any], tuple[jax.Array, jax.Array]]:
    """Return a function `(variables, batch, noise_scale) -> (loss, updates_statistics)`.

    Fixed noise is added to each weight array of up to `max_noisy_size` values, because many losses
    agree at zero or optimal weights.
    """

    def probe_loss(frozen: FrozenArrays, variables: Variables, batch: Tree, scale: Any) -> Any:
        weights = jax.tree.map(
            lambda x: _add_noise(scale, x) if x.size <= max_noisy_size else x, variables.weights
        )
        noisy = variables._replace(weights=weights)
        loss, (mutable, _) = task.model.compute_loss(noisy, frozen, batch, jax.random.key(0))
        pairs = zip(*map(jax.tree.leaves, (mutable, variables.mutable)), strict=True)
        changes = [jnp.any(new != old) for new, old in pairs if trees.is_float(old)]
        return trees.get_weights(loss), jnp.any(jnp.array(changes, bool))

    return functools.partial(CompiledFunction("probe_loss", probe_loss, task.mesh), task.frozen)


def _add_noise(scale: Any, x: jax.Array) -> jax.Array:
    """The noise is a hash of the index, so that it is the same on any backend and version."""
    bits = jnp.zeros(x.shape, jnp.uint32)
    for axis in range(x.ndim):
        bits += jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis)
        bits = (bits ^ (bits >> 15)) * np.uint32(2654435761)
    bits = (bits ^ (bits >> 15)) * np.uint32(2246822519)
    return x + (scale * ((bits >> 24).astype(jnp.float32) / 128 - 1)).astype(x.dtype)


def check_mean_of_parts(task: Task, variables: Variables) -> None:
    """Raise if accumulation by sample count would not give the gradient of the whole batch.

    For halves P and Q of batches, a mean over samples has L(PQ) + L(QP) = L(PP) + L(QQ), also with
    dropout. All four have one shape, so they share a compilation and most rounding errors.
    """
    if task.model.batch_weight is not None:
        return
    batches = task.source.get_first_batches(_MAX_CHECKED_BATCH_COUNT)
    size, probe = count_samples(batches[0]), make_loss_probe(task)
    if any(x.shape[:1] != (size,) for x in jax.tree.leaves(batches[0])):
        return
    half_size = max(1, size // 2)
    halves = [
        jax.tree.map(lambda x, start=start: x[start : start + half_size], batch)
        for batch in batches
        for start in sorted({0, size - half_size})
    ]

    def compute_loss(*parts: Tree) -> float:
        """Return NaN if the loss needs another batch size, or normalizes over the batch."""
        batch = jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts)
        try:
            loss, updates_statistics = probe(variables, batch, _NOISE_SCALE)
        except (TypeError, ValueError, AssertionError):
            return math.nan
        return math.nan if updates_statistics else float(loss)

    pairs = list(zip(halves, reversed(halves), strict=True))[: (len(halves) + 1) // 2]
    comparisons = [[compute_loss(*x) for x in ((p, q), (q, p), (p, p), (q, q))] for p, q in pairs]
    if not (task.model.has_state or jax.tree.leaves(variables.mutable)):
        # A sum over the samples passes the first test. With dropout, this one would be random.
        doubled, single = comparisons[0][2], compute_loss(halves[0])
        if abs(doubled - 2 * single) < abs(single) / 20:
            comparisons.append([doubled, doubled, single, single])
    for losses in comparisons:
        whole, parts = sum(losses[:2]) / 2, sum(losses[2:]) / 2
        has_16_bits = all(math.frexp(x)[0] * 2**11 % 1 == 0 for x in losses)
        tolerance = (2**-6 if has_16_bits else 1e-4) * max(map(abs, losses))
        if math.isfinite(whole) and not abs(whole - parts) <= tolerance:
            raise ValueError(
                f"accumulation_steps needs a loss that is a mean over the samples, but loss_fn "
                f"gives {whole:.6g} for a batch whose parts have a mean of {parts:.6g}. Pass "
                "batch_weight, a function of the batch that returns the number of terms in the "
                "loss's mean, such as lambda batch: batch['mask'].sum(). To weight all batches "
                "equally, pass batch_weight=lambda batch: 1."
            )
