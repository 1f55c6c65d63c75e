"""The runs that were stored in format 1. They use only names that the released docs show."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gsgd_optax as gx

STORED_STEP_COUNT, CONTINUED_STEP_COUNT = 12, 3
LEARNING_RATE = 0.02

OPTAX_NAMES = "adam adamw amsgrad nadam nadamw radam adamax adabelief yogi adagrad adadelta rmsprop"
PYTORCH_NAMES = "adam adamw nadam radam adamax adagrad adadelta rmsprop"
POLICIES = {
    "barzilai_borwein": gx.policies.barzilai_borwein(),
    "sgd_bb": gx.policies.sgd_bb(5),
    "adgd": gx.policies.adgd(),
    "polyak": gx.policies.polyak(),
    "lagged_cauchy": gx.policies.lagged_cauchy(),
    "hypergradient": gx.policies.hypergradient(1e-5),
    "adagrad_norm": gx.policies.adagrad_norm(),
    "dog": gx.policies.dog(0.1),
    "prodigy": gx.policies.prodigy(start=0.1),
}


def make_five_stages(state_dtype):
    return optax.chain(
        gx.ema_second_moment(state_dtype=state_dtype),
        gx.variance_correction(),
        gx.ema_first_moment(state_dtype=state_dtype),
        gx.heavy_ball(0.5, state_dtype=state_dtype),
        gx.lr_schedule(LEARNING_RATE / 10),
    )


def make_wrapped(state_dtype):
    groups = {
        "kernel": optax.inject_hyperparams(gx.adamw, hyperparam_dtype=jnp.float32)(
            LEARNING_RATE, state_dtype=state_dtype
        ),
        "bias": optax.adam(LEARNING_RATE),
    }
    partitioned = optax.partition(groups, {name: name for name in groups})
    return optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), partitioned), 5)


def make_eigenbasis(state_dtype):
    stages = (
        gx.ema_second_moment(0.9, state_dtype=state_dtype),
        gx.balanced_correction(),
        gx.ema_first_moment(state_dtype=state_dtype),
    )
    return optax.chain(gx.eigenbasis(*stages), gx.lr_schedule(LEARNING_RATE))


def bind(preset, *arguments, **options):
    return functools.partial(preset, LEARNING_RATE, *arguments, **options)


# Each factory takes `state_dtype`.
FACTORIES = {
    **{name: bind(getattr(gx, name)) for name in OPTAX_NAMES.split()},
    **{f"pytorch.{name}": bind(getattr(gx.pytorch, name)) for name in PYTORCH_NAMES.split()},
    "gsgd": bind(gx.gsgd, momentum=0.5, debias=True, weight_decay=0.01),
    "sgd": bind(gx.sgd, 0.9, dampening=0.1, weight_decay=0.01),
    "nesterov": bind(gx.nesterov, weight_decay=0.01),
    "restart": bind(gx.nesterov, gx.momentum.restart(gx.momentum.fista())),
    "rmsprop_centered": bind(gx.rmsprop, centered=True, momentum=0.5, nesterov=True),
    "adam_scheduled_decay": bind(gx.adam, lambda k: 0.9 - 0.5 / (k + 1.0)),
    "pytorch.sgd": bind(gx.pytorch.sgd, 0.9),
    "pytorch.amsgrad": bind(gx.pytorch.adam, amsgrad=True),
    "pytorch.rmsprop_momentum": bind(gx.pytorch.rmsprop, momentum=0.5, centered=True),
    "polyak_heavy_ball": functools.partial(gx.polyak_heavy_ball, 50.0, 1.0),
    "triple_momentum": functools.partial(gx.triple_momentum, 50.0, 1.0),
    "auto": functools.partial(gx.auto, 100),
    "five_stages": make_five_stages,
    "wrapped": make_wrapped,
    "eigenbasis": make_eigenbasis,
}
FULL_PRECISION_FACTORIES = {
    "auto_full_batch": lambda state_dtype: gx.auto_full_batch(memory=5),
    "auto_full_batch_default": lambda state_dtype: gx.auto_full_batch(),
    "sgd_plain": bind(gx.sgd),
    **{name: bind(gx.sgd, policy=policy) for name, policy in POLICIES.items()},
}

# (optimizer name, dtype of the weights, state_dtype)
STATE_CASES = [
    *((name, "float32", None) for name in FACTORIES | FULL_PRECISION_FACTORIES),
    *((name, "float32", "bfloat16") for name in FACTORIES),
    *((name, "bfloat16", "int8") for name in FACTORIES),
    *((name, "bfloat16", None) for name in ("adamw", "nesterov", "auto", "auto_full_batch")),
    ("adamw", "float16", None),
]
FIT_CASES = [
    ("adamw", "float32", None),
    ("adamw", "bfloat16", "int8"),
    ("auto", "float32", None),
    ("auto_full_batch", "float32", None),
    ("wrapped", "float32", "bfloat16"),
]


def get_case_name(case):
    return "-".join(map(str, case))


def make_optimizer(case):
    return (FACTORIES | FULL_PRECISION_FACTORIES)[case[0]](state_dtype=case[2])


def make_params(case):
    rng = np.random.RandomState(0)
    shapes = {"kernel": (40, 3), "bias": (3,)}
    return {name: jnp.asarray(rng.normal(size=shape), case[1]) for name, shape in shapes.items()}


def make_data():
    rng = np.random.RandomState(1)
    return tuple(rng.normal(size=(60, width)).astype(np.float32) for width in (40, 3))


def compute_loss(params, batch):
    return jnp.mean((batch[0] @ params["kernel"] + params["bias"] - batch[1]) ** 2)


def run_steps(optimizer, params, state, step_count):
    value_fn = functools.partial(compute_loss, batch=make_data())

    def step(_, carry):
        value, grads = jax.value_and_grad(value_fn)(carry[0])
        updates, state = optimizer.update(grads, carry[1], carry[0], value=value, value_fn=value_fn)
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, step_count, step, (params, state))


def run_fit(case, epochs, **options):
    batch_size = None if case[0] == "auto_full_batch" else 16
    arguments = compute_loss, make_params(case), make_data(), make_optimizer(case)
    return gx.fit(*arguments, epochs=epochs, batch_size=batch_size, **options)
