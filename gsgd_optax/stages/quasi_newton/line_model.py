"""The cubic that interpolates the loss and its slope at both ends of a step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from gsgd_optax.extend import divide_safely

NO_MINIMUM = 1e6


class LineModel(NamedTuple):
    """φ(t) = −t + curvature·t²/2 + excess·(3t² − 2t³), for the fraction t of the step.

    Its unit is the decrease −gᵀs that the initial slope predicts. `curvature` is the mean of φ'',
    and `excess` is the change of the loss that the two slopes do not explain.
    """

    curvature: jax.Array
    excess: jax.Array

    def compute_change(self, t: jax.Array | float) -> jax.Array:
        return t * (-1 + t * (self.curvature / 2 + self.excess * (3 - 2 * t)))

    def compute_gradient_fraction(self, t: jax.Array) -> jax.Array:
        """The fraction of the step's gradient change that occurs up to t."""
        return t * (1 + divide_safely(6 * self.excess * (1 - t), self.curvature, 0))

    def compute_curvature_ratio(self) -> jax.Array:
        """The curvature at the end of the step, relative to the mean."""
        return 1 - divide_safely(6 * self.excess, self.curvature, 0)

    def is_quadratic(self, tolerance: float) -> jax.Array:
        return jnp.abs(6 * self.excess) < tolerance * self.curvature

    def find_minimum(self) -> jax.Array:
        """The first local minimum at t > 0, or `NO_MINIMUM`."""
        initial_curvature = self.curvature + 6 * self.excess
        discriminant = initial_curvature**2 - 24 * self.excess
        root = jnp.sqrt(jnp.where(discriminant > 0, discriminant, 1))
        t = divide_safely(2, initial_curvature + root, NO_MINIMUM)
        return jnp.where(discriminant > 0, jnp.minimum(t, NO_MINIMUM), NO_MINIMUM)

    def find_backtracking_point(self) -> jax.Array:
        """After a rise, the cubic's minimum, moved halfway to the parabola's if that is smaller."""
        parabola_minimum = divide_safely(0.5, self.compute_change(1.0) + 1, 0)
        t = jnp.where(self.find_minimum() < 1, self.find_minimum(), parabola_minimum)
        return (t + jnp.minimum(t, parabola_minimum)) / 2
