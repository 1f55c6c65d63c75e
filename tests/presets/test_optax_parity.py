"""Each preset follows the installed optax optimizer of its name, and has its state's fields."""

import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gsgd_optax as gx
from tests.catalog import OPTAX_NAMES
from tests.helpers import apply_gradients, assert_close

NAMES = [*OPTAX_NAMES, "lamb", "lars", "adafactor", "muon"]
DECAYS = {"b1": 0.7, "b2": 0.95, "eps": 1e-3}
MASK = {"a": True, "b": False}
DECAY = {"weight_decay": 0.1, "mask": MASK}
NAMED_DECAY = {"weight_decay": 0.1, "weight_decay_mask": MASK}
OPTIONS = [
    *((name, {}) for name in NAMES),
    *((name, DECAYS) for name in ("adamax", "yogi")),
    *((name, DECAYS | {"eps_root": 1e-4, "nesterov": True}) for name in ("adam", "radam")),
    *((name, DECAYS | DECAY | {"eps_root": 1e-4}) for name in ("nadamw", "lamb")),
    ("adamw", {"weight_decay": lambda k: 0.1 * jnp.cos(k / 200.0), "mask": MASK}),
    ("amsgrad", DECAYS | {"bias_correction_mu": False, "eps_root": 1e-4}),
    ("amsgrad", {"bias_correction_nu": False}),
    ("radam", {"threshold": 20.0}),
    ("adabelief", DECAYS | NAMED_DECAY | {"eps_root": 1e-4, "nesterov": True}),
    ("adagrad", {"initial_accumulator_value": 0.0, "eps": 1e-3}),
    ("adadelta", NAMED_DECAY | {"rho": 0.5, "eps": 1e-3}),
    ("adadelta", {"rho": 0.0}),
    ("rmsprop", {"decay": 0.5, "eps": 1e-3, "initial_scale": 1.0, "eps_in_sqrt": False}),
    ("rmsprop", {"centered": True, "initial_scale": 0.5}),
    ("rmsprop", {"centered": True, "bias_correction": True, "eps": 1e-3}),
    ("rmsprop", {"bias_correction": True, "momentum": 0.9}),
    ("rmsprop", {"momentum": 0.9, "nesterov": True}),
    ("sgd", {"momentum": 0.9, "nesterov": True}),
    ("lion", DECAY | {"b1": 0.7, "b2": 0.95}),
    ("ademamix", DECAYS | DECAY | {"b3": 0.99, "alpha": lambda k: k / 40.0}),
    ("lars", NAMED_DECAY | {"trust_coefficient": 0.5, "eps": 1e-3, "trust_ratio_mask": MASK}),
    ("lars", {"weight_decay": 0.1, "trust_coefficient": 0.5, "nesterov": True}),
    ("adafactor", {"min_dim_size_to_factor": 2, "decay_rate": 0.6, "clipping_threshold": 0.5}),
    ("adafactor", {"momentum": 0.9, "weight_decay_rate": 0.01, "weight_decay_mask": MASK}),
    ("adafactor", {"multiply_by_parameter_scale": False, "clipping_threshold": None, "eps": 0.1}),
    ("muon", NAMED_DECAY | {"adam_weight_decay": 0.2, "adam_learning_rate": 0.003, "beta": 0.8}),
    ("muon", {"nesterov": False, "adaptive": True, "consistent_rms": 0.2, "ns_coeffs": "dion"}),
    *(("muon", {"preconditioning": name}) for name in ("spectral", "schatten", "aol")),
    (
        "muon",
        {"muon_weight_dimension_numbers": {"a": None, "b": None}},
    ),
]

_rng = np.random.default_rng(0)
PARAMS = {"a": _rng.normal(size=(3, 7)), "b": _rng.normal(size=4)}
GRADS = {
    "a": _rng.normal(size=(200, 3, 7)),
    "b": _rng.normal(size=(200, 4)) * np.geomspace(3, 0.1, 200)[:, None] * [0, 1, 1, 1],
}


def get_optax_factory(name):
    return getattr(optax, name, None) or getattr(optax.contrib, name)


@pytest.mark.parametrize(("name", "options"), OPTIONS)
def test_follows_optax_for_200_steps(name, options, x64):
    schedule = optax.cosine_decay_schedule(0.02, 200)
    actual, expected = (
        apply_gradients(make(schedule, **options), PARAMS, GRADS)[0]
        for make in (getattr(gx, name), get_optax_factory(name))
    )
    # optax computes Adafactor's decay in float32.
    assert_close(actual, expected, 1e-6 if name == "adafactor" else 1e-10)


def test_muon_follows_optax_on_stacked_and_tall_matrices(x64):
    rng, numbers = np.random.default_rng(0), optax.contrib.MuonDimensionNumbers
    shapes = {"tall": (9, 2), "heads": (5, 2, 3), "stack": (2, 4, 3), "twin": (4, 3)}
    axes = {
        "tall": numbers(),
        "heads": numbers(0, (1, 2)),
        "stack": numbers(1, 2),
        "twin": numbers(),
    }
    grads = {name: rng.normal(size=(5, *shape)) for name, shape in shapes.items()}
    params = jax.tree.map(lambda g: g[0], grads)
    actual, expected = (
        apply_gradients(make(0.1, muon_weight_dimension_numbers=axes), params, grads)[0]
        for make in (gx.muon, optax.contrib.muon)
    )
    assert_close(actual, expected, 1e-10)


@pytest.mark.parametrize("name", [*NAMES, "sgd"])
def test_has_optax_argument_names_order_and_defaults(name):
    actual, expected = (
        [(p.name, p.default) for p in inspect.signature(make).parameters.values()]
        for make in (getattr(gx, name), get_optax_factory(name))
    )
    assert actual[1 : len(expected)] == expected[1:]


FIELDS = [
    ("adam", {}, "count mu nu"),
    ("amsgrad", {}, "count mu nu nu_max"),
    ("radam", {}, "count mu nu"),
    ("sgd", {"momentum": 0.9}, "trace"),
    ("adagrad", {}, "sum_of_squares"),
    ("adadelta", {}, "e_g e_x"),
    ("rmsprop", {"centered": True, "momentum": 0.9}, "mu nu trace"),
    ("lion", {}, "count mu"),
    ("ademamix", {}, "count m1 m2 nu"),
    ("adafactor", {}, "count v_row v_col v"),
]


@pytest.mark.parametrize(("name", "options", "fields"), FIELDS)
def test_tree_get_and_set_move_a_run_from_optax(name, options, fields, x64):
    optimizer, baseline = (
        make(0.01, **options) for make in (getattr(gx, name), get_optax_factory(name))
    )
    params, baseline_state = apply_gradients(baseline, PARAMS, GRADS)
    values = {field: optax.tree.get(baseline_state, field) for field in fields.split()}
    state = optax.tree.set(optimizer.init(params), **values)
    (actual, state), (expected, baseline_state) = (
        jax.jit(x.update)(PARAMS, x_state, params)
        for x, x_state in ((optimizer, state), (baseline, baseline_state))
    )
    chex.assert_trees_all_close(actual, expected, rtol=1e-6)
    for field in values:
        chex.assert_trees_all_close(
            optax.tree.get(state, field), optax.tree.get(baseline_state, field), rtol=1e-6
        )


def test_dtype_arguments_set_only_their_own_buffer():
    def get_dtypes(optimizer, dtype, *fields):
        state = optimizer.init(jnp.ones(2, dtype))
        return [optax.tree.get(state, field).dtype.name for field in fields]

    adam = gx.adam(0.1, mu_dtype=jnp.bfloat16)
    assert get_dtypes(adam, jnp.float32, "mu", "nu") == ["bfloat16", "float32"]
    adam = gx.adam(0.1, mu_dtype=jnp.complex64)
    assert get_dtypes(adam, jnp.complex64, "mu", "nu") == ["complex64", "float32"]
    sgd = gx.sgd(0.1, 0.9, accumulator_dtype=jnp.bfloat16)
    assert get_dtypes(sgd, jnp.float32, "trace") == ["bfloat16"]


def test_a_schedule_has_the_same_value_inside_a_lambda(x64):
    schedule = optax.linear_schedule(0.1, 0.0, 7)
    for learning_rate in (schedule, lambda k: schedule(k)):
        state = apply_gradients(gx.sgd(learning_rate), 0.0, np.ones(4))[1]
        assert_close(gx.diagnostics(state)["learning_rate"], 0.1 * 4 / 7, 1e-15)
