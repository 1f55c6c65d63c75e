"""Adam through each interface that users call, and the cost of policies and accessors."""

import functools
import itertools

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from flax.training.train_state import TrainState

import gsgd_optax as gx
from benchmarks.runners import LEARNING_RATE, StepRunner, apply_step, make_step_runner, make_tree
from benchmarks.timing import format_ratio, format_table, publish_result, time_interleaved

STEP_COUNT = 10  # In one call of `scan` or `fit`.


def make_train_state_runner(optimizer, grads):
    state = TrainState.create(apply_fn=None, params=jax.tree.map(jnp.copy, grads), tx=optimizer)
    step = jax.jit(lambda state, grads: (state.apply_gradients(grads=grads),), donate_argnums=0)
    return StepRunner(step, (state.replace(step=jnp.int32(0)),), grads)


def make_nnx_runner(optimizer, grads):
    model = nnx.Dict({name: nnx.Param(jnp.copy(g)) for name, g in grads.items()})

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, grads):
        optimizer.update(model, grads)
        return model, optimizer

    carry = model, nnx.Optimizer(model, optimizer, wrt=nnx.Param)
    return StepRunner(step, carry, jax.tree.map(jnp.copy, nnx.state(model)))


def make_pmap_runner(optimizer, grads):
    step = jax.pmap(functools.partial(apply_step, optimizer), donate_argnums=(0, 1))
    replicate_tree = jax.pmap(lambda _, tree: tree, in_axes=(0, None))
    *carry, grads = replicate_tree(
        jnp.arange(jax.local_device_count()), (grads, optimizer.init(grads), grads)
    )
    return StepRunner(step, carry, grads)


def compute_half_square(params, _):
    return optax.tree.norm(params, squared=True) / 2


def make_fit_runner(optimizer, grads):
    def step(params, _):
        return (
            gx.fit(
                compute_half_square,
                params,
                jnp.zeros(STEP_COUNT),
                optimizer,
                epochs=1,
                batch_size=1,
            ).params,
        )

    return StepRunner(step, (grads,), None)


def make_scan_runner(optimizer, grads):
    def run_steps(params, state, grads):
        def take_step(_, carry):
            return apply_step(optimizer, *carry, jax.tree.map(jnp.add, grads, carry[0]))

        return jax.lax.fori_loop(0, STEP_COUNT, take_step, (params, state))

    carry = jax.tree.map(jnp.copy, (grads, optimizer.init(grads)))
    return StepRunner(jax.jit(run_steps, donate_argnums=(0, 1)), carry, grads)


def make_mesh_runner(optimizer, grads):
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    specs = jax.tree.map(lambda x: jax.P(*[None] * (x.ndim - 1), "data"), grads)
    shardings = jax.tree.map(functools.partial(jax.NamedSharding, mesh), specs)
    return make_step_runner(optimizer, jax.device_put(grads, shardings))


INTERFACES = {
    "`scan`": make_scan_runner,
    "a mesh": make_mesh_runner,
    "`update`": make_step_runner,
    "`TrainState`": make_train_state_runner,
    "`nnx.Optimizer`": make_nnx_runner,
    "`pmap`": make_pmap_runner,
    "`fit`": make_fit_runner,
}
SIZES = [(10**3, 1), (10**6, 50), (5 * 10**7, 7)]


def benchmark_interfaces():
    rows = []
    for weight_count, leaf_count in SIZES:
        grads, row = (
            make_tree(weight_count, leaf_count),
            [f"{weight_count:.0e}".replace("+0", ""), leaf_count],
        )
        for make in INTERFACES.values():
            runners = {library: make(library.adam(LEARNING_RATE), grads) for library in (gx, optax)}
            seconds = time_interleaved(runners, round_count=3 if weight_count > 10**7 else 7)
            row.append(format_ratio(seconds[optax] / seconds[gx]))
        rows.append(row)
    publish_result("interfaces", format_table(["weights", "leaves", *INTERFACES], rows))


def make_alternating_runner(optimizer, grads):
    """A runner whose gradient changes at each step, as the secant policies expect."""
    runner = make_step_runner(optimizer, grads)
    gradients = itertools.cycle([optax.tree.scale(0.5, grads), grads])

    def run_steps(call_count):
        for _ in range(call_count):
            runner.grads = next(gradients)
            runner(1)
        return runner.carry

    return run_steps


def benchmark_policies():
    policies = gx.policies
    steps = {
        **{
            f"`policies.{name}`": gx.sgd(LEARNING_RATE, policy=getattr(policies, name)(*arguments))
            for name, *arguments in [
                ("step_decay", 0.5, 100),
                ("polyak",),
                ("cauchy",),
                ("lagged_cauchy",),
                ("barzilai_borwein",),
                ("sgd_bb", 10),
                ("adgd",),
                ("hypergradient", 1e-9),
                ("adagrad_norm",),
                ("prodigy",),
            ]
        },
        # At a smaller factor than its documented 1, DoG's steps round to zero.
        "`policies.dog`": gx.sgd(1.0, policy=policies.dog()),
        "`nesterov` with `fista`": gx.nesterov(LEARNING_RATE, gx.momentum.fista()),
        "`nesterov` with `restart`": gx.nesterov(LEARNING_RATE, gx.momentum.restart(0.9)),
        "`auto`": gx.auto(10**6),
        "`auto_full_batch(memory=10)`": gx.auto_full_batch(memory=10),
        "`optax.scale_by_lbfgs(10)`": optax.chain(
            optax.scale_by_lbfgs(10), optax.sgd(LEARNING_RATE)
        ),
        "`optax.polyak_sgd`": optax.polyak_sgd(LEARNING_RATE),
        "`optax.contrib.dog`": optax.contrib.dog(1.0),
    }
    heavy_ball_chain = optax.chain(gx.heavy_ball(), gx.lr_schedule(LEARNING_RATE))
    accessors = {"eval_params": gx.nesterov(LEARNING_RATE), "lookahead_params": heavy_ball_chain}
    columns = []
    for grads in (make_tree(6_000_000, 2), make_tree(100_000, 10)):
        runners = {"adam": make_step_runner(optax.adam(LEARNING_RATE), grads)} | {
            n: make_alternating_runner(o, grads) for n, o in steps.items()
        }
        runners["`policies.sgd_bb`"](20)  # Its first two epochs are a special case.
        for name, optimizer in accessors.items():
            read = jax.jit(getattr(gx, name))
            runners[f"`{name}`"] = StepRunner(
                lambda _, arguments, read=read: (read(*arguments),),
                (None,),
                (grads, optimizer.init(grads)),
            )
        seconds = time_interleaved(runners, round_count=5)
        columns.append({name: f"{time / seconds['adam']:.1f}" for name, time in seconds.items()})
    rows = [[name, *(column[name] for column in columns)] for name in list(columns[0])[1:]]
    publish_result(
        "policies",
        format_table(
            ["cost in `optax.adam` steps", "6M weights, 2 leaves", "100k, 10 leaves"], rows
        ),
    )
