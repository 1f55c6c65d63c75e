"""Optimizers with the argument names, defaults and numbers of `torch.optim`.

`lr` may be a schedule. `weight_decay` is added to the gradient unless it is decoupled.
"""

from gsgd_optax.presets.pytorch import (
    adadelta,
    adagrad,
    adam,
    adamax,
    adamw,
    nadam,
    radam,
    rmsprop,
    sgd,
)
from gsgd_optax.presets.pytorch_muon import muon

__all__ = [
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "muon",
    "nadam",
    "radam",
    "rmsprop",
    "sgd",
]
