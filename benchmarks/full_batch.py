"""`auto_full_batch` against other quasi-Newton solvers on CUTEst, logistic regression and PINNs."""

import functools

import jax
import numpy as np
from matplotlib.figure import Figure

from benchmarks import full_batch_solvers as solvers
from benchmarks.smooth_problems import HELD_OUT, MODELS, TUNING, load_problem
from benchmarks.timing import (
    DOCS_DIRECTORY,
    compute_geometric_mean,
    format_ratio,
    format_table,
    publish_result,
)

OURS, BASELINE = "auto_full_batch", "SciPy L-BFGS-B"
SOLVERS = {
    "float64": {
        OURS: solvers.run_auto_full_batch,
        BASELINE: functools.partial(solvers.run_scipy, method="L-BFGS-B"),
        "SciPy BFGS": functools.partial(solvers.run_scipy, method="BFGS"),
        "optax.lbfgs": solvers.run_optax_lbfgs,
        "optimistix": solvers.run_optimistix,
    },
    "float32": {
        OURS: functools.partial(solvers.run_auto_full_batch, dtype="float32"),
        BASELINE: functools.partial(solvers.run_scipy, method="L-BFGS-B", dtype="float32"),
    },
}
TOLERANCES = {"float64": 1e-8, "float32": 1e-4}


def count_evaluations(traces, target, dtype):
    """For each solver that ran, the evaluations after which its answer stays within tolerance."""
    traces = {solver: trace for solver, trace in traces.items() if trace is not None}
    if target is None:
        minimum = min(np.nanmin(trace) for trace in traces.values())
        scale = min(traces[BASELINE][0] - minimum, max(abs(minimum), 1))
        target = minimum + TOLERANCES[dtype] * scale

    def count_trace(trace):
        count = np.flatnonzero(~(trace <= target)).max(initial=-1) + 2
        return count if count <= min(len(trace), solvers.EVALUATION_LIMIT) else np.inf

    return {solver: count_trace(trace) for solver, trace in traces.items()}


def compare_solver(counts, solver):
    """The cells: problems that both ran, solved by ours, solved by `solver`, and the mean ratio."""
    pairs = np.array([(row[OURS], row[solver]) for row in counts if solver in row])
    is_solved = np.isfinite(pairs)
    ours, theirs = pairs[is_solved.all(1)].T
    return len(pairs), *is_solved.sum(0), format_ratio(compute_geometric_mean(theirs / ours))


def draw_performance_profile(counts):
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    factors = np.geomspace(1, 16, 400)
    groups = {
        "no bounds, n ≤ 500": [row for row in counts if "SciPy BFGS" in row],
        "all": [{solver: row[solver] for solver in (OURS, BASELINE)} for row in counts],
    }
    for axes, (title, rows) in zip(figure.subplots(1, 2), groups.items(), strict=True):
        for solver in rows[0]:
            ratios = [row[solver] / min(*row.values(), solvers.EVALUATION_LIMIT) for row in rows]
            axes.semilogx(factors, np.mean(ratios <= factors[:, None], 1), base=2, label=solver)
        axes.set(title=f"{len(rows)} held-out problems: {title}", xlim=(1, 16), ylim=(0, 1.02))
        axes.set(xlabel="evaluations, relative to the best solver", ylabel="fraction solved")
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.legend(loc="lower right")
    figure.savefig(DOCS_DIRECTORY / "images" / "full_batch_profile.png", dpi=90)


def publish_comparison(counts, problems):
    small = [name for name in HELD_OUT if problems[name].start.size < 10]
    large = [name for name in HELD_OUT if problems[name].start.size > 1024]
    comparisons = [
        ("held out", HELD_OUT, "float64", BASELINE),
        ("held out, under 10 variables", small, "float64", BASELINE),
        ("held out, over 1,024 variables", large, "float64", BASELINE),
        ("held out, bounded", [n for n in HELD_OUT if problems[n].bounds], "float64", BASELINE),
        ("held out, CUTEst only", [n for n in HELD_OUT if n not in MODELS], "float64", BASELINE),
        ("held out, float32", HELD_OUT, "float32", BASELINE),
        *(("held out", HELD_OUT, "float64", solver) for solver in list(SOLVERS["float64"])[2:]),
        ("tuned on", TUNING, "float64", BASELINE),
        ("tuned on, float32", TUNING, "float32", BASELINE),
    ]
    rows = [
        [label, solver, *compare_solver([counts[dtype][name] for name in names], solver)]
        for label, names, dtype, solver in comparisons
    ]
    header = ["problems", "baseline", "count", "we solve", "it solves", "fewer evaluations"]
    lines = [format_table(header, rows), ""]
    for dtype, table in counts.items():
        missed = [name for name, row in table.items() if row[OURS] == np.inf > row[BASELINE]]
        lines.append(f"- Solved in {dtype} by L-BFGS-B only: {', '.join(missed) or 'none'}.")
    publish_result("full batch", "\n".join(lines))
    draw_performance_profile([counts["float64"][name] for name in HELD_OUT])


def benchmark_full_batch():
    with jax.enable_x64(True):
        problems = {name: load_problem(name) for name in TUNING + HELD_OUT}
    counts = {dtype: {} for dtype in SOLVERS}
    for dtype, runners in SOLVERS.items():
        for name, problem in problems.items():
            traces = {solver: run(name) for solver, run in runners.items()}
            counts[dtype][name] = count_evaluations(traces, problem.target, dtype)
            print(dtype, name, problem.start.size, *counts[dtype][name].values(), flush=True)
    publish_comparison(counts, problems)
