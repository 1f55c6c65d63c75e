"""The inverse Hessian H of L-BFGS, built on an adaptive diagonal."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gsgd_optax.extend import Tree, divide_safely, dot, strip_metadata, with_auto_axes, zeros_like
from gsgd_optax.stages.quasi_newton.packing import Leaves, Packing

PAIR_BYTES = 256 * 2**20
LONG_MEMORY_SIZE = 1024
SYMMETRY_TOLERANCE = 0.05


def add_scaled(a: Leaves, scale: Any, b: Leaves) -> Leaves:
    """a + scale·b, in the dtypes of `a`."""
    return [(x + scale * y).astype(x.dtype) for x, y in zip(a, b, strict=True)]


def _compute_products(stacks: Any, leaves: Leaves) -> jax.Array:
    """The inner product of `leaves` with each entry of the stacks."""

    def multiply_rows(stacks: Any, leaves: Leaves) -> jax.Array:
        rows = zip(stacks, leaves, strict=True)
        products = (jnp.tensordot(s, x.conj(), x.ndim, precision="highest") for s, x in rows)
        return functools.reduce(jnp.add, products).real

    return with_auto_axes(multiply_rows, like=0.0)(stacks, leaves)


def _combine_entries(stacks: Any, coefficients: jax.Array) -> Leaves:
    return [jnp.tensordot(coefficients, stack, 1, precision="highest") for stack in stacks]


class Secant(NamedTuple):
    """A step s and its gradient change y, as unit vectors so that no product overflows."""

    s: Leaves
    y: Leaves
    cosine: jax.Array  # sᵀy
    norm_ratio: jax.Array  # ‖s‖/‖y‖ before normalization
    sign_agreement: jax.Array  # Σ sᵢyᵢ / Σ |sᵢyᵢ|, which does not depend on the weights' units.


class CurvaturePairs(NamedTuple):
    """A ring buffer of secants, with one stack for each array of a `Packing`.

    The two-loop recursion is two solves with the triangle R of the sᵢᵀyⱼ, i ≤ j. Its inverse is
    stored, which gains a column with each new pair and loses a row with each old one.
    """

    steps: Any
    grad_changes: Any
    r_inverse: jax.Array
    step_weights: jax.Array  # ‖sᵢ‖/‖yᵢ‖ · sᵢᵀyᵢ
    newest_index: jax.Array

    def insert(self, should_insert: jax.Array, secant: Secant) -> "CurvaturePairs":
        index = (self.newest_index + 1) % len(self.step_weights)
        is_new = jnp.arange(len(self.step_weights)) == index

        def write_entry(stack: jax.Array, x: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_index_in_dim(stack, x.astype(stack.dtype), index, 0)

        # XLA writes in place only inside a branch, and if nothing else reads the old stacks.
        steps, grad_changes = jax.lax.cond(
            should_insert,
            lambda stacks: jax.tree.map(write_entry, stacks, (tuple(secant.s), tuple(secant.y))),
            lambda stacks: stacks,
            (self.steps, self.grad_changes),
        )
        remaining = jnp.where(is_new | is_new[:, None], 0, self.r_inverse)
        column = is_new - (remaining * _compute_products(steps, secant.y)).sum(1)
        column = divide_safely(column, secant.cosine, 0)
        return CurvaturePairs(
            steps,
            grad_changes,
            jnp.where(should_insert, jnp.where(is_new, column[:, None], remaining), self.r_inverse),
            jnp.where(should_insert & is_new, secant.norm_ratio * secant.cosine, self.step_weights),
            jnp.where(should_insert, index, self.newest_index),
        )

    def scale_newest(self, factor: jax.Array) -> "CurvaturePairs":
        """Multiply the curvature along the newest step by `factor` (Biggs's update)."""
        is_newest = jnp.arange(len(self.step_weights)) == self.newest_index
        return self._replace(step_weights=self.step_weights / jnp.where(is_newest, factor, 1))

    def is_symmetric(self, secant: Secant, previous_norm_ratio: jax.Array) -> jax.Array:
        """Whether one symmetric Hessian explains the newest pair, `secant`, and the one before."""
        index = (self.newest_index - 1) % len(self.step_weights)
        s, y = ([stack[index] for stack in stacks] for stacks in (self.steps, self.grad_changes))
        ratio = divide_safely(secant.norm_ratio, previous_norm_ratio, 0)
        asymmetry = ratio * dot(secant.s, y) - dot(secant.y, s)
        limit = SYMMETRY_TOLERANCE**2 * ratio * secant.cosine * dot(s, y)
        return (index != self.newest_index) & (asymmetry**2 < limit)

    def multiply(self, g: Leaves, gamma: jax.Array, diagonal: Leaves) -> Leaves:
        """H g, for the H that these pairs build from γ·diag(diagonal)."""
        a = (self.r_inverse * _compute_products(self.steps, g)).sum(1)
        r = optax.tree.sub(g, _combine_entries(self.grad_changes, a))
        r = [gamma * d * x for d, x in zip(diagonal, r, strict=True)]
        c = self.step_weights * a - _compute_products(self.grad_changes, r)
        return add_scaled(r, 1, _combine_entries(self.steps, (self.r_inverse.T * c).sum(1)))


def init_pairs(weights: Tree, memory: int | None) -> CurvaturePairs:
    leaves = jax.tree.leaves(weights)
    if memory is None:
        size, byte_count = sum(x.size for x in leaves), sum(x.nbytes for x in leaves)
        memory = min(4 * size + 4, 256) if size <= LONG_MEMORY_SIZE else 64
        memory = min(memory, max(PAIR_BYTES // (2 * byte_count + 1), 5))
    zeros = tuple(Packing(leaves).pack_leaves(zeros_like(leaves)))
    stacks = strip_metadata(jax.tree.map(lambda x: jax.lax.broadcast(x, (memory,)), zeros))
    row = jnp.zeros(memory, jnp.result_type(jnp.float32, *(x.real for x in leaves)))
    return CurvaturePairs(stacks, stacks, jnp.diag(row), row, jnp.int32(0))
