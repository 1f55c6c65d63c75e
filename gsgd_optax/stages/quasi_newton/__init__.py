"""L-BFGS as a choice of A, with safeguarded steps and box constraints."""

from gsgd_optax.stages.quasi_newton.stage import QuasiNewtonState, quasi_newton

__all__ = ["QuasiNewtonState", "quasi_newton"]
