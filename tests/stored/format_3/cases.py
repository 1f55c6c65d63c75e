"""The runs that were stored in format 3. They use only names that the released docs show.

An optimizer that is not here has the state that it had in format 2.
"""

import functools

import jax
import jax.numpy as jnp
import optax

import gsgd_optax as gx
from tests.stored.format_1.cases import bind, make_data
from tests.stored.format_2 import cases as format_2

FUSED_ROLE = gx.ParamRole("matrix", (0,), (1,), split_axis=1, split_sizes=(12, 24))
FACTORIES = format_2.MATRIX_FACTORIES | {
    "auto_fused": functools.partial(gx.auto, 100, roles={"first": {"kernel": FUSED_ROLE}}),
    "shampoo": bind(gx.shampoo),
    "shampoo_kl": bind(gx.shampoo, kl=True),
    "schedule_free_adamw": bind(gx.schedule_free_adamw),
    "schedule_free_sgd": bind(gx.schedule_free_sgd),
}

# (optimizer name, dtype of the weights, state_dtype)
STATE_CASES = [
    *((name, "float32", None) for name in FACTORIES),
    *((name, "bfloat16", "int8") for name in ("auto", "shampoo", "schedule_free_adamw")),
]
# Each run, its stored length and its continued length.
FIT_RUNS = {
    "auto": (functools.partial(format_2.run_fit, ("auto_without_horizon", "bfloat16", None)), 3, 4),
    "adamw": (functools.partial(format_2.run_fit, ("adamw", "bfloat16", "int8")), 3, 4),
    "stream": (format_2.run_stream_fit, 7, 12),
}


def make_optimizer(case):
    return FACTORIES[case[0]](state_dtype=case[2])


def make_params(case):
    return format_2.make_params(("muon", case[1]))


def take_steps(optimizer, params, state, step_count):
    def take_step(_, carry):
        weights = optax.tree.cast(carry[0], jnp.float32)
        grads = jax.grad(format_2.compute_loss)(weights, make_data())
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, step_count, take_step, (params, state))
