"""Every optimizer, as a function of its learning rate. One line here joins the shared suites."""

import functools

import jax
import jax.numpy as jnp
import optax

import gsgd_optax as gx
from tests.custom_stage import make_custom_optimizer


def make_five_stages(rate):
    return optax.chain(
        gx.ema_second_moment(),
        gx.variance_correction(),
        gx.ema_first_moment(),
        gx.heavy_ball(0.5),
        gx.lr_schedule(rate),
    )


def make_normuon(rate, roles=None):
    stages = gx.ema_first_moment(), gx.orthogonalize(roles=roles), gx.normalize_rows(roles=roles)
    return gx.extend.make_preset(*stages, gx.lr_schedule(rate))


def with_policy(policy):
    return lambda rate: gx.sgd(rate, policy=policy)


def shrink_params(params, alpha):
    return jax.tree.map(lambda x: x / (1 + alpha), params)


OPTAX_NAMES = [
    *("adam", "adamw", "amsgrad", "nadam", "nadamw", "radam", "adamax", "adabelief", "yogi"),
    *("adagrad", "adadelta", "rmsprop", "lion", "ademamix"),
]
# Other arguments for stages that are already in ELEMENTWISE. They join the checks that only trace.
VARIANTS = {
    **{name: getattr(gx, name) for name in ("adam", "adamw", "nadam", "rmsprop")},
    **{
        f"pytorch.{name}": getattr(gx.pytorch, name)
        for name in gx.pytorch.__all__
        if name != "muon"
    },
    "schedule_free_sgd": functools.partial(gx.schedule_free_sgd, warmup_steps=2),
    "polyak_heavy_ball": lambda rate, **options: gx.polyak_heavy_ball(1 / rate, 1.0, **options),
    "step_decay": with_policy(gx.policies.step_decay(0.5, 2)),
}

# Steps that treat each element independently.
ELEMENTWISE = {
    "five_stages": make_five_stages,
    "custom": make_custom_optimizer,
    "gsgd": functools.partial(gx.gsgd, momentum=0.5, debias=True, weight_decay=0.01),
    "sgd": functools.partial(gx.sgd, momentum=0.9, dampening=0.1, weight_decay=0.01, nesterov=True),
    "nesterov": functools.partial(gx.nesterov, weight_decay=0.01),
    "fista": functools.partial(gx.nesterov, momentum=gx.momentum.fista(), prox=shrink_params),
    "triple_momentum": lambda rate, **options: gx.triple_momentum(1 / rate, 1.0, **options),
    "rmsprop_centered": functools.partial(gx.rmsprop, centered=True, momentum=0.5, nesterov=True),
    "pytorch.rmsprop_momentum": functools.partial(gx.pytorch.rmsprop, momentum=0.5),
    "schedule_free_adamw": functools.partial(gx.schedule_free_adamw, weight_decay=0.01),
    "average_params": lambda rate: gx.average_params(gx.adam(rate), 0.9),
    **{name: getattr(gx, name) for name in OPTAX_NAMES if name not in VARIANTS},
}

# Steps that take norms of the whole tree, each as a function of the shard_map axis.
GLOBAL_NORM = {
    "bb": lambda axis: with_policy(gx.policies.barzilai_borwein(axis_name=axis)),
    "sgd_bb": lambda axis: with_policy(gx.policies.sgd_bb(2, axis_name=axis)),
    "adgd": lambda axis: with_policy(gx.policies.adgd(axis_name=axis)),
    "polyak": lambda axis: with_policy(gx.policies.polyak(axis_name=axis)),
    "cauchy": lambda axis: with_policy(gx.policies.lagged_cauchy(axis_name=axis)),
    "hypergradient": lambda axis: with_policy(gx.policies.hypergradient(1e-4, axis_name=axis)),
    "dog": lambda axis: with_policy(gx.policies.dog(0.1, axis_name=axis)),
    "prodigy": lambda axis: with_policy(gx.policies.prodigy(start=0.5, axis_name=axis)),
    "restart": lambda axis: functools.partial(
        gx.nesterov, momentum=gx.momentum.restart(gx.momentum.fista(), axis_name=axis)
    ),
}

# Rounded state, where a difference in the last bit may flip a rounding.
COMPACT = {
    "adam_bfloat16": lambda rate: gx.adam(rate, state_dtype=jnp.bfloat16),
    "gsgd_int8": lambda rate: gx.gsgd(rate, momentum=0.5, state_dtype=jnp.int8),
}

# Neither has a learning rate.
AUTOMATIC = {
    "auto": lambda rate, **options: gx.auto(1 / rate, weight_decay=rate, **options),
    "auto_full_batch": lambda _: gx.auto_full_batch(),
}

# Steps that need each array whole.
WHOLE_ARRAY = AUTOMATIC | {
    "muon": gx.muon,
    "soap": functools.partial(gx.soap, eps=1e-3),
    "shampoo": functools.partial(gx.shampoo, kl=True, matrix_eps=1e-3, block_size=16),
    "normuon": make_normuon,
    "lamb": gx.lamb,
    "lars": functools.partial(gx.lars, weight_decay=0.01, trust_coefficient=0.1, nesterov=True),
    "adafactor": functools.partial(
        gx.adafactor, min_dim_size_to_factor=2, momentum=0.5, weight_decay_rate=0.01
    ),
}

OPTIMIZERS = ELEMENTWISE | {name: make(None) for name, make in GLOBAL_NORM.items()}
OPTIMIZERS |= COMPACT | WHOLE_ARRAY
ALL_OPTIMIZERS = OPTIMIZERS | VARIANTS
