"""Rules for α_k.

Inside `shard_map` with sharded weights, give a policy the mesh axis as `axis_name`, and its norms
cover all the shards. Under `jit` and `pmap` it needs none.
"""

from gsgd_optax.policies.history import adagrad_norm, dog, hypergradient, step_decay
from gsgd_optax.policies.loss_based import cauchy, lagged_cauchy, polyak
from gsgd_optax.policies.prodigy import bounded_prodigy, prodigy
from gsgd_optax.policies.secant import adgd, barzilai_borwein, sgd_bb

__all__ = [
    "adagrad_norm",
    "adgd",
    "barzilai_borwein",
    "bounded_prodigy",
    "cauchy",
    "dog",
    "hypergradient",
    "lagged_cauchy",
    "polyak",
    "prodigy",
    "sgd_bb",
    "step_decay",
]
