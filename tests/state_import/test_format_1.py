"""Every state that the released code stored continues the run that the released code continued."""

import functools
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import gsgd_optax as gx
from tests.state_import import runs
from tests.stored.format_1 import cases

DIRECTORY = Path(cases.__file__).parent
CASES = {cases.get_case_name(case): case for case in cases.STATE_CASES}
FULL_BATCH = ("auto_full_batch", "auto_full_batch_default")
REWRITTEN = ("auto", *FULL_BATCH)  # Their algorithms changed, and so do their next steps.
COMPILED = ("eigenbasis", "wrapped")  # An eager step would compile their cond each time.


@functools.cache
def read_fixture(name):
    return serialization.msgpack_restore((DIRECTORY / f"{name}.msgpack").read_bytes())


def read_case(name):
    entry = read_fixture("states")[name]
    return cases.make_optimizer(CASES[name]), jax.tree.map(jnp.asarray, entry["params"]), entry


def select_cases(optimizer_names, is_selected=True):
    return [name for name, case in CASES.items() if (case[0] in optimizer_names) == is_selected]


def import_case(name):
    optimizer, params, entry = read_case(name)
    state = gx.import_state(optimizer, params, entry["state"])
    chex.assert_trees_all_equal_shapes_and_dtypes(state, optimizer.init(params))
    return params, state, entry


compute_loss = jax.jit(functools.partial(cases.compute_loss, batch=cases.make_data()))
compute_gradient = jax.jit(jax.value_and_grad(compute_loss))


@functools.cache
def make_continuation(optimizer_name):
    """The optimizer with float32 state, and a function that continues a run with it."""
    optimizer = cases.make_optimizer((optimizer_name, None, None))
    update = functools.partial(optimizer.update, value_fn=compute_loss)
    update = jax.jit(update) if optimizer_name in COMPILED else update

    def continue_run(params, state):
        for _ in range(cases.CONTINUED_STEP_COUNT):
            value, grads = compute_gradient(params)
            updates, state = update(grads, state, params, value=value)
            params = optax.apply_updates(params, updates)
        return params

    return optimizer, continue_run


@pytest.mark.parametrize("name", select_cases(REWRITTEN, is_selected=False))
def test_run_continues(name):
    optimizer_name, params_dtype, state_dtype = CASES[name]
    params, state, entry = import_case(name)
    # The released code went on rounding its state, and its random bits were others.
    tolerance = {None: 2e-4, "bfloat16": 0.01, "int8": 0.12}[state_dtype]
    if params_dtype != "float32" and optimizer_name in (*COMPILED, "adadelta", "pytorch.adadelta"):
        tolerance = 0.45  # Many of their steps are below one ULP of the weights.
        params = optax.tree.cast(params, jnp.float32) if optimizer_name in COMPILED else params
    # Widening the imported state is exact, and saves compiling each step for each dtype.
    wide_optimizer, continue_run = make_continuation(optimizer_name)
    actual = continue_run(params, gx.import_state(wide_optimizer, params, state))
    assert runs.compute_relative_error(actual, entry["continued_params"], params) < tolerance


@pytest.mark.parametrize("name", select_cases(FULL_BATCH))
def test_full_batch_state_keeps_its_base_point(name):
    _, state, entry = import_case(name)
    stored = entry["state"].get("inner_state", entry["state"])["0"]["kept"]
    chex.assert_trees_all_equal(optax.tree.get(state, "base"), stored["base"])
    assert gx.diagnostics(state)["step"] == cases.STORED_STEP_COUNT


def test_orbax_and_leafless_forms_give_the_same_state():
    with ocp.PyTreeCheckpointer() as checkpointer:
        metadata = checkpointer.metadata(DIRECTORY / "states_orbax").item_metadata.tree
        arguments = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), metadata)
        stored = checkpointer.restore(DIRECTORY / "states_orbax", restore_args=arguments)
    assert len(stored) == 6
    for name, source in stored.items():
        optimizer, params, entry = read_case(name)
        expected = gx.import_state(optimizer, params, entry["state"])
        for form in (source, runs.remove_leafless_nodes(entry["state"])):
            chex.assert_trees_all_equal(gx.import_state(optimizer, params, form), expected)


def bind_policy(policy):
    return functools.partial(gx.sgd, policy=policy)


# The optimizers of the released test suite, where they are not named after their preset.
CATALOG = {
    **{name: bind_policy(policy) for name, policy in cases.POLICIES.items()},
    "bb": bind_policy(gx.policies.barzilai_borwein()),
    "cauchy": bind_policy(gx.policies.cauchy()),
    "step_decay": bind_policy(gx.policies.step_decay(0.5, 2)),
    "five_stages": lambda _: cases.make_five_stages(None),
    "fista": lambda rate: gx.nesterov(rate, gx.momentum.fista(), prox=lambda x, _: x),
    "adam_bfloat16": functools.partial(gx.adam, state_dtype=jnp.bfloat16),
    "gsgd_int8": functools.partial(gx.gsgd, momentum=0.5, state_dtype=jnp.int8),
    "pytorch.sgd": gx.pytorch.sgd,
}


@pytest.mark.parametrize("name", read_fixture("states_after_one_step"))
def test_state_of_the_released_catalog_opens(name):
    params = {"w": jnp.arange(6.0).reshape(2, 3), "half": jnp.ones(2, jnp.bfloat16)}
    optimizer = CATALOG[name](0.1) if name in CATALOG else cases.make_optimizer((name, None, None))
    state = gx.import_state(optimizer, params, read_fixture("states_after_one_step")[name])
    assert gx.diagnostics(state)["step"] == 1


@pytest.mark.parametrize(
    ("name", "bit_count"),
    [("adamw-bfloat16-None", 16), ("adamw-bfloat16-int8", 8), ("adamw-float16-None", 16)],
)
def test_float32_remainder_becomes_a_fraction_of_the_ulp(name, bit_count):
    params, state, entry = import_case(name)
    weight, stored = np.float64(params["kernel"]), entry["state"]["remainder"]["kernel"]
    ulp = 2.0 ** np.floor(np.log2(np.abs(weight + stored))) * float(jnp.finfo(CASES[name][1]).eps)
    sign = np.sign(weight) if CASES[name][1] == "bfloat16" else 1
    expected = sign * stored / ulp * 2**bit_count
    np.testing.assert_allclose(state.remainder["kernel"], expected, rtol=0, atol=1)


def make_stage_state(**kept):
    return {"count": np.int32(5), "kept": kept}


@pytest.mark.parametrize(("dtype", "largest"), [(jnp.bfloat16, 0x7FFF), (jnp.float16, 0x7FF8)])
def test_remainder_at_a_tie_is_clipped_and_a_stale_one_is_dropped(dtype, largest):
    remainder = np.float32([0.5, -0.25, 3]) * float(jnp.finfo(dtype).eps)
    source = {"remainder": remainder, "inner_state": [make_stage_state(rate=0.1)]}
    state = gx.import_state(gx.lr_schedule(0.1), jnp.ones(3, dtype), source)
    np.testing.assert_array_equal(state.remainder, [largest, -0x8000, 0])


def test_int8_codes_count_eighths_of_an_octave():
    codes = np.zeros((2, 33), np.int8)
    codes[0, :3], codes[0, 32], codes[1, 0] = (120, -124, 112), 120, 127
    mu = {"codes": codes, "exponents": np.uint8([[127, 130], [126, 0]])}
    source = [make_stage_state(mu=mu, dither=np.uint32(5)), make_stage_state(rate=0.1)]
    state = gx.import_state(gx.gsgd(0.1, b2=None), jnp.zeros((2, 33)), source)
    expected = np.zeros((2, 33))
    expected[0, :3], expected[0, 32], expected[1, 0] = (1, -1.5, 0.5), 8, 15 / 16
    np.testing.assert_array_equal(optax.tree.get(state, "mu"), expected)


def get_dense_basis(stored):
    """Q = I − P (E − U)ᵀ."""
    return np.eye(40) - stored["p"] @ (np.eye(40, 16) - stored["u"]).T


@pytest.mark.parametrize("name", select_cases(["auto"]))
def test_auto_keeps_its_count_moments_and_basis(name):
    params, state, entry = import_case(name)
    assert gx.diagnostics(state)["step"] == cases.STORED_STEP_COUNT
    stored = entry["state"].get("inner_state", entry["state"])["0"]["kept"]
    basis = stored["bases"]["kernel"]
    w, v = (optax.tree.get(state, name)[0] for name in "wv")
    np.testing.assert_allclose(np.eye(40) - w @ v.T, get_dense_basis(basis), atol=1e-6)
    for field, index, rotation in (("nu", "0", np.eye(40)), ("mu", "2", get_dense_basis(basis))):
        # A stage by itself decodes the stored buffer, and has no basis to rotate it out of.
        stage = gx.ema_first_moment if field == "mu" else gx.ema_second_moment
        decoded = gx.import_state(stage(debias=True), params, stored["inner"][index])
        expected = optax.tree.get(decoded, field)
        expected["kernel"] = rotation @ np.asarray(expected["kernel"])
        actual = gx.unpack(optax.tree.get(state, field))
        if field == "nu":
            actual = actual.leaves | {"kernel": actual.stacks[0][0]}
        tolerance = {None: 1e-5, "bfloat16": 2**-8, "int8": 2**-4}[CASES[name][2]]
        chex.assert_trees_all_close(actual, expected, rtol=tolerance, atol=1e-4)


def test_auto_may_follow_other_optimizers():
    names = "eigenbasis-float32-None", "auto-float32-None"
    optimizer = optax.chain(*(read_case(name)[0] for name in names))
    params = read_case(names[0])[1]
    state = gx.import_state(optimizer, params, [read_case(name)[2]["state"] for name in names])
    chex.assert_trees_all_equal(state, tuple(import_case(name)[1] for name in names))


def test_moments_leave_a_basis_whose_axis_is_no_longer_rotated():
    optimizer, params, entry = read_case("eigenbasis-float32-None")
    stored = entry["state"]["0"]["kept"]

    def rename_kernel(tree):  # A `weight` is (fan-out, fan-in), but format 1 rotated its rows.
        if not isinstance(tree, dict):
            return tree
        names = {"kernel": "weight", "bias": "offset"}  # A `bias` would show the layout.
        return {names.get(key, key): rename_kernel(x) for key, x in tree.items()}

    state = gx.import_state(optimizer, rename_kernel(params), rename_kernel(entry["state"]))
    q = get_dense_basis(stored["bases"]["kernel"])
    for name, index, rotation in (("mu", "2", q), ("nu", "0", q**2)):
        expected = rotation @ stored["inner"][index]["kept"][name]["kernel"]
        np.testing.assert_allclose(optax.tree.get(state, name)["weight"], expected, atol=1e-4)


def test_bases_are_stacked_by_shape():
    rng, shapes = np.random.RandomState(0), {"a": (4, 3), "b": (1, 3), "c": (5, 3), "d": (4, 3)}
    params = runs.make_tree(0, shapes=shapes)
    bases = {
        name: {key: rng.normal(size=(rows, rows)).astype(np.float32) for key in ("u", "sketch")}
        for name, (rows, _) in shapes.items()
        if rows > 1
    }
    inner = [make_stage_state(mu=params)]
    source = [make_stage_state(bases=bases, wait=3, inner=inner), make_stage_state(rate=0.1)]
    optimizer = optax.chain(gx.eigenbasis(gx.ema_first_moment()), gx.lr_schedule(0.1))
    state = gx.import_state(optimizer, params, source)
    stacks = [pair.fan_in for pair in state[0].values.bases]
    np.testing.assert_array_equal(stacks[1].u, [bases["a"]["u"], bases["d"]["u"]])
    np.testing.assert_array_equal(stacks[2].covariance, [bases["c"]["sketch"] @ bases["c"]["u"].T])
    expected = [np.stack([params[name] for name in names]) for names in ("b", "ad", "c")]
    chex.assert_trees_all_equal(list(optax.tree.get(state, "mu").stacks), expected)


@pytest.mark.parametrize(
    ("name", "optimizer", "message"),
    [
        ("amsgrad", gx.adam(0.1), "source/0/kept/nu_max has no counterpart"),
        ("adam", gx.gsgd(0.1), "source/0/kept/mass has no counterpart"),
        ("rmsprop", gx.rmsprop(0.1, bias_correction=True), "mean_log_decay, which source/0 lacks"),
        ("dog", gx.sgd(0.1), "kept/policy has no counterpart"),
    ],
)
def test_state_of_another_preset_raises(name, optimizer, message):
    _, params, entry = read_case(f"{name}-float32-None")
    with pytest.raises(ValueError, match=message):
        gx.import_state(optimizer, params, entry["state"])
