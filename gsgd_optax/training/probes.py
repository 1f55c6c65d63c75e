"""Numerical checks of what a loss function computes."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.training.compilation import CompiledFunction
from gsgd_optax.training.data.chunk import BatchSource, count_samples
from gsgd_optax.training.model import Variables
from gsgd_optax.training.objective import Objective

_MAX_CHECKED_BATCH_COUNT = 4


def make_loss_probe(
    objective: Objective, perturb: Callable[[jax.Array], jax.Array]
) -> Callable[[Variables, Tree], tuple[jax.Array, jax.Array]]:
    """Return a function `(variables, batch) -> (loss, updates_statistics)`.

    `perturb` is applied to each weight array, because many losses agree at zero or optimal weights.
    """

    def probe_loss(variables: Variables, batch: Tree) -> Any:
        weights = jax.tree.map(lambda x: perturb(x).astype(x.dtype), variables.weights)
        key = jax.random.key(0) if objective.model.has_state else None
        output = objective.compute_output(variables._replace(weights=weights), key, batch)
        pairs = zip(*map(jax.tree.leaves, (output.mutable, variables.mutable)), strict=True)
        changes = [jnp.any(new != old) for new, old in pairs if trees.is_float(old)]
        return output.loss, jnp.any(jnp.array(changes, bool))

    return CompiledFunction("probe_loss", probe_loss, objective.mesh)


def make_noise(x: jax.Array) -> jax.Array:
    """Return values in [0, 1) like `x`: a hash of the index, equal on any backend and version."""
    bits = jnp.zeros(x.shape, jnp.uint32)
    for axis in range(x.ndim):
        bits += jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis)
        bits = (bits ^ (bits >> 15)) * np.uint32(2654435761)
    bits = (bits ^ (bits >> 15)) * np.uint32(2246822519)
    return ((bits >> 24).astype(jnp.float32) / 256).astype(x.dtype)


def check_mean_of_parts(objective: Objective, source: BatchSource, variables: Variables) -> None:
    """Raise if accumulation by sample count would not give the gradient of the whole batch.

    For halves P and Q of batches, a mean over samples has L(PQ) + L(QP) = L(PP) + L(QQ), also with
    dropout. All four have one shape, so they share a compilation and most rounding errors.
    """
    if objective.model.batch_weight is not None:
        return
    batches = source.get_first_batches(_MAX_CHECKED_BATCH_COUNT)
    size = count_samples(batches[0])
    probe = make_loss_probe(objective, lambda x: x + (make_noise(x) - 0.5) / 10)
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
            loss, updates_statistics = probe(variables, batch)
        except (TypeError, ValueError, AssertionError):
            return math.nan
        return math.nan if updates_statistics else float(loss)

    pairs = list(zip(halves, reversed(halves), strict=True))[: (len(halves) + 1) // 2]
    comparisons = [[compute_loss(*x) for x in ((p, q), (q, p), (p, p), (q, q))] for p, q in pairs]
    if not (objective.model.has_state or jax.tree.leaves(variables.mutable)):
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
