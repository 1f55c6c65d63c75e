"""A state from optax continues the run that optax continues."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import gsgd_optax as gx
from tests.state_import import runs

SCHEDULE = optax.linear_schedule(0.1, 0.01, 8)
FACTORED = {"min_dim_size_to_factor": 2}
NAMES = "adam adamw amsgrad nadam nadamw adamax adabelief yogi adagrad adadelta rmsprop lion lamb"
PRESETS = [
    *((name, {}) for name in [*NAMES.split(), "sgd", "ademamix", "muon"]),
    ("radam", {"b2": 0.9}),
    ("sgd", {"momentum": 0.9, "nesterov": True}),
    ("rmsprop", {"centered": True, "bias_correction": True, "momentum": 0.5}),
    ("rmsprop", {"momentum": 0.5, "nesterov": True}),
    ("lars", {"trust_coefficient": 1.0, "nesterov": True}),
    ("adafactor", {"momentum": 0.5, **FACTORED}),
]


def get_factory(library, name):
    return getattr(library, name, None) or getattr(optax.contrib, name)


def assert_run_continues(theirs, ours, step_count=3, tolerance=1e-3):
    params, source = runs.start_run(theirs, step_count=step_count)
    state = runs.import_all_forms(ours, params, source)
    steps = range(step_count, step_count + 3)
    expected, _ = runs.run_steps(theirs, params, source, steps)
    actual, _ = runs.run_steps(ours, params, state, steps)
    assert runs.compute_relative_error(actual, expected, params) < tolerance


@pytest.mark.parametrize(("name", "options"), PRESETS, ids=str)
def test_preset_continues(name, options):
    assert_run_continues(*(get_factory(x, name)(SCHEDULE, **options) for x in (optax, gx)))


def make_partition(library):
    groups = {"kernel": library.adamw(SCHEDULE), "bias": library.sgd(0.1)}
    return optax.partition(groups, {name: name for name in groups})


WRAPPERS = {
    "chain": lambda x: optax.chain(
        optax.clip_by_global_norm(1.0),
        x.adam(0.1),
        optax.scale_by_schedule(SCHEDULE),
        optax.ema(0.5),
    ),
    "partition": make_partition,
    "masked": lambda x: optax.chain(
        optax.masked(x.adam(0.1), {"kernel": True, "bias": False}),
        optax.masked(x.adam(0.2), {"kernel": False, "bias": True}),
    ),
    "multi_steps": lambda x: optax.MultiSteps(x.adam(SCHEDULE), 2),
    "inject_hyperparams": lambda x: optax.inject_hyperparams(x.adamw)(SCHEDULE),
    "two_traces": lambda x: optax.chain(optax.trace(0.5), x.sgd(0.1, 0.9)),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrapped_optimizer_continues(name):
    assert_run_continues(WRAPPERS[name](optax), WRAPPERS[name](gx))


def test_named_chain_is_matched_by_name():
    params, source = runs.start_run(optax.named_chain(("adam", optax.adam(0.1))))
    optimizer = optax.named_chain(("clip", optax.clip(1.0)), ("adam", gx.adam(0.1)))
    state = gx.import_state(optimizer, params, source)
    chex.assert_trees_all_equal(optax.tree.get(state, "nu"), source["adam"][0].nu)


def test_inject_hyperparams_may_be_on_one_side():
    assert_run_continues(optax.inject_hyperparams(optax.adagrad)(SCHEDULE), gx.adagrad(SCHEDULE))
    assert_run_continues(optax.adagrad(SCHEDULE), optax.inject_hyperparams(gx.adagrad)(SCHEDULE))


def test_injected_hyperparameters_come_from_the_source():
    params, source = runs.start_run(optax.inject_hyperparams(optax.adam)(0.2, b1=0.5))
    optimizer = optax.inject_hyperparams(gx.adam)(0.1)
    state = gx.import_state(optimizer, params, source)
    expected, _ = runs.run_steps(optax.adam(0.2, b1=0.5), params, source.inner_state, [3])
    chex.assert_trees_all_close(
        runs.run_steps(optimizer, params, state, [3])[0], expected, atol=1e-5
    )


def test_hand_built_chain_continues():
    stages = gx.ema_first_moment(debias=True), gx.ema_second_moment(debias=True)
    correction = gx.variance_correction(eps_in_sqrt=False)
    assert_run_continues(optax.adam(0.1), optax.chain(*stages, correction, gx.lr_schedule(0.1)))


@pytest.mark.parametrize(("state_dtype", "tolerance"), [("bfloat16", 0.01), ("int8", 0.1)])
def test_centered_moment_becomes_a_variance_in_compact_state(state_dtype, tolerance):
    params, source = runs.start_run(optax.rmsprop(0.1, 0.5, centered=True))
    optimizer = gx.rmsprop(0.1, 0.5, centered=True, state_dtype=state_dtype)
    variance = optax.tree.get(gx.import_state(optimizer, params, source), "variance")
    expected = jax.tree.map(lambda nu, mu: nu - mu**2, source[0].nu, source[0].mu)
    chex.assert_trees_all_close(gx.unpack(variance), expected, rtol=tolerance)


def test_eval_params_steps_back_from_the_lookahead_point():
    params, trace = runs.make_tree(0), runs.make_tree(1)
    theirs, ours = (
        optax.MultiSteps(x.rmsprop(0.1, momentum=0.5, nesterov=True), 3) for x in (optax, gx)
    )
    state = gx.import_state(ours, params, optax.tree.set(theirs.init(params), trace=trace))
    expected = jax.tree.map(lambda y, step: y - 0.5 * step, params, trace)
    chex.assert_trees_all_close(gx.eval_params(params, state), expected, atol=1e-6)


def test_step_count_sets_the_count_that_the_source_lacks():
    params, source = runs.start_run(optax.adagrad(0.1))
    state = gx.import_state(gx.adagrad(SCHEDULE), params, source, step_count=3)
    assert gx.diagnostics(state)["step"] == 3


def test_muon_needs_the_groups_of_optax():
    params = runs.make_tree(0, shapes={"embedding": (40, 3), "bias": (3,)})
    source = optax.contrib.muon(0.1).init(params)
    with pytest.raises(ValueError, match=r"nu/embedding is missing.*muon_weight_dimension_numbers"):
        gx.import_state(gx.muon(0.1), params, source)
    source = optax.tree.set(source, count=5)
    state = gx.import_state(gx.muon(0.1, roles={"embedding": "matrix"}), params, source)
    assert gx.diagnostics(state)["step"] == 5


@pytest.mark.parametrize("to_source", [lambda x: x.opt_state, lambda x: nnx.state(x)["opt_state"]])
def test_nnx_optimizer_continues(to_source):
    model = nnx.Linear(40, 3, kernel_init=lambda *_: runs.make_tree(0)["kernel"], rngs=nnx.Rngs(0))
    grads = nnx.clone(nnx.state(model, nnx.Param))
    theirs = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    theirs.update(model, grads)
    our_model = nnx.clone(model)
    ours = nnx.Optimizer(our_model, gx.adam(0.1), wrt=nnx.Param)
    state = gx.import_state(ours.tx, nnx.state(our_model, nnx.Param), to_source(theirs))
    ours.opt_state = jax.tree.unflatten(jax.tree.structure(ours.opt_state), jax.tree.leaves(state))
    grads = jax.tree.map(jnp.cos, grads)
    theirs.update(model, grads)
    ours.update(our_model, grads)
    chex.assert_trees_all_close(nnx.state(our_model), nnx.state(model), atol=1e-5)


MISMATCHES = {
    "source/0/mu has no counterpart": (optax.adam(0.1), gx.rmsprop(0.1)),
    "FirstMomentState needs mu": (optax.rmsprop(0.1), gx.gsgd(0.1)),
    "needs nu, nu_max.*source/0/nu": (optax.adam(0.1), gx.amsgrad(0.1)),
    "CenteredMomentState needs mu, nu": (optax.adam(0.1), gx.rmsprop(0.1, centered=True)),
    "SecondMomentState needs nu": (optax.novograd(0.1), gx.adam(0.1)),
    "needs last_step.*source/0/trace": (optax.sgd(0.1, 0.9), gx.nesterov(0.1)),
    "needs trace.*source/2/trace": (
        optax.rmsprop(0.1, momentum=0.9),
        gx.pytorch.rmsprop(momentum=0.9),
    ),
    "needs policy_state": (optax.adam(0.1), gx.adam(0.1, policy=gx.policies.dog())),
    "needs a count.*step_count=": (optax.rmsprop(0.1), gx.rmsprop(0.1, bias_correction=True)),
    r"v_row/kernel has the shape \(1,\)": (optax.adafactor(), gx.adafactor(**FACTORED)),
    "MultiStepsState needs acc_grads": (optax.adam(0.1), optax.MultiSteps(gx.adam(0.1), 2)),
    "source/inner_states": (make_partition(optax), gx.adamw(0.1)),
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_mismatch_names_the_field(message):
    theirs, ours = MISMATCHES[message]
    params = runs.make_tree(0)
    with pytest.raises(ValueError, match=message):
        gx.import_state(ours, params, theirs.init(params))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"bias": (3,)}, "source/0/nu/kernel is missing"),
        ({"bias": (3,), "kernel": (3, 40)}, r"nu/kernel has the shape \(3, 40\), expected \(40, 3"),
        ({**runs.SHAPES, "scale": (3,)}, "source/0/nu/scale has no counterpart"),
    ],
)
def test_state_of_other_params_raises(shapes, message):
    source = optax.adam(0.1).init(runs.make_tree(0, shapes=shapes))
    with pytest.raises(ValueError, match=message):
        gx.import_state(gx.adam(0.1), runs.make_tree(0), source)


def test_conflicting_counts_raise():
    params, (adam, schedule) = runs.start_run(optax.adam(SCHEDULE))
    with pytest.raises(ValueError, match="source/0/count is 3, source/1/count is 0"):
        gx.import_state(gx.adam(SCHEDULE), params, (adam, schedule._replace(count=0)))


def test_invalid_arguments_raise():
    params, source = runs.start_run(optax.adam(0.1))
    with pytest.raises(TypeError, match="got str"):
        gx.import_state(gx.adam(0.1), params, "state.msgpack")
    with pytest.raises(ValueError, match="step_count must be an integer"):
        gx.import_state(gx.adam(0.1), params, source, step_count=1.5)
    with pytest.raises(ValueError, match="param_map is for a PyTorch"):
        gx.import_state(gx.adam(0.1), params, source, param_map={})
