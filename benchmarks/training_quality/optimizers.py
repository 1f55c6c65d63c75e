"""The optimizers under comparison, as functions of the run length and of traced settings."""

from functools import partial

import jax
import jax.numpy as jnp
import optax

import gsgd_optax as gx

LEARNING_RATES = tuple(1e-3 * 2.0**exponent for exponent in range(-8, 13))
MULTIPLIERS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
# Each setting's grid, in the order in which a search of one run at a time tries them.
GRIDS = {
    "learning_rate": LEARNING_RATES,
    "adam_multiplier": MULTIPLIERS,
    "embedding_multiplier": MULTIPLIERS,
    "warmup": (0, 0.01, 0.03, 0.1, 0.3, 0.5, 0.7),
    "weight_decay": (0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30),
    "b1": (0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99),
    "b2": (0.5, 0.8, 0.9, 0.95, 0.99, 0.999, 0.9999),
    "clip_norm": (0.001, 0.1, 1, 1e30),
}
ADAMW_START = {
    "learning_rate": 4e-3,
    "embedding_multiplier": 1,
    "warmup": 0.1,
    "weight_decay": 0.1,
    "b1": 0.9,
    "b2": 0.99,
    "clip_norm": 1,
}
MUON_START = ADAMW_START | {"adam_multiplier": 1, "warmup": 0.03}


def create_schedule(peak, warmup, step_count):
    """Warm up linearly over the fraction `warmup` of the run, then decay linearly to 0."""
    warmup_count = warmup * step_count
    return lambda k: (
        peak
        * jnp.minimum((k + 1) / (warmup_count + 1), (step_count - k) / (step_count - warmup_count))
    )


def is_embedding(path):
    return any(word in jax.tree_util.keystr(path).lower() for word in ("embed", "position"))


def select_decayed(params):
    return jax.tree.map_with_path(lambda path, x: x.ndim > 1 and path[-1].key != "bias", params)


def assign_muon_axes(params):
    """Give hidden matrices to Muon, and embeddings, named heads and vectors to AdamW."""

    def assign_leaf_axes(path, is_matrix, x):
        name = jax.tree_util.keystr(path)
        if not is_matrix or is_embedding(path) or "lm_head" in name or "classifier" in name:
            return None
        split = 1 if x.ndim == 3 and path[-2].key in ("query", "key", "value") else x.ndim - 1
        axes = tuple(range(x.ndim))
        return optax.contrib.MuonDimensionNumbers(axes[:split], axes[split:])

    return jax.tree.map_with_path(assign_leaf_axes, select_decayed(params), params)


def create_baseline(create_inner, step_count, learning_rate, warmup, clip_norm, **settings):
    """Add clipping, the schedule and the embeddings' own learning rate to an optimizer."""

    def clip_gradients(grads, _):
        factor = jnp.minimum(clip_norm / optax.tree.norm(optax.tree.cast(grads, jnp.float32)), 1)
        return jax.tree.map(lambda g: (factor * g).astype(g.dtype), grads)

    def label_embeddings(params):
        return jax.tree.map_with_path(lambda path, _: is_embedding(path), params)

    multipliers = {False: 1, True: settings.pop("embedding_multiplier")}
    groups = {
        label: create_inner(create_schedule(learning_rate * x, warmup, step_count), **settings)
        for label, x in multipliers.items()
    }
    return optax.chain(optax.stateless(clip_gradients), optax.partition(groups, label_embeddings))


def create_muon(schedule, b1, b2, weight_decay, adam_multiplier, muon=optax.contrib.muon):
    return muon(
        schedule,
        beta=b1,
        weight_decay=weight_decay,
        adam_b2=b2,
        adam_learning_rate=lambda k: adam_multiplier * schedule(k),
        muon_weight_dimension_numbers=assign_muon_axes,
        consistent_rms=0.2,
    )


def define_adam_baseline(create_inner, **options):
    return partial(create_baseline, partial(create_inner, mask=select_decayed, **options))


def create_prodigy(step_count):
    return optax.contrib.prodigy(create_schedule(1.0, 0.05, step_count), safeguard_warmup=True)


def create_schedule_free(step_count):
    """Use the setting that won AlgoPerf's self-tuning track."""

    def compute_learning_rate(k):
        return 0.0025 * jnp.minimum((k + 1) / (0.02 * step_count), 1)

    adamw = optax.adamw(compute_learning_rate, b1=0.0, b2=0.9955, weight_decay=0.0812)
    return optax.contrib.schedule_free(adamw, compute_learning_rate, b1=0.9)


PRECISION_OPTIONS = {
    "bfloat16 weights": {},
    "bfloat16 weights and state": {"state_dtype": jnp.bfloat16},
    "bfloat16 weights, int8 state": {"state_dtype": jnp.int8},
    "bfloat16 weights, int8 state, no remainder": {"state_dtype": jnp.int8, "residual_bits": 0},
}
OPTIMIZERS = {
    "AdamW": define_adam_baseline(optax.adamw),
    "Muon": partial(create_baseline, create_muon),
    "gx.muon": partial(create_baseline, partial(create_muon, muon=gx.muon)),
    "gx.soap": define_adam_baseline(gx.soap, max_size=511),  # Below the tiny GPT's vocabulary.
    "Prodigy": create_prodigy,
    "schedule-free": create_schedule_free,
    "auto": gx.auto,
    "auto, not orthogonalized": partial(gx.auto, orthogonalize=False),
    "auto, no horizon": lambda _: gx.auto(),
} | {name: define_adam_baseline(gx.adamw, **x) for name, x in PRECISION_OPTIONS.items()}
TUNING_STARTS = {"AdamW": ADAMW_START, "Muon": MUON_START, "gx.soap": ADAMW_START}
# The optimizers that run with the tuned settings of another.
SETTINGS_SOURCES = {"gx.muon": "Muon"} | dict.fromkeys(PRECISION_OPTIONS, "AdamW")
