"""The tables and the figure, from stored results."""

import numpy as np
from matplotlib.figure import Figure

from benchmarks.timing import DOCS_DIRECTORY, compute_geometric_mean, format_table, publish_result
from benchmarks.training_quality.optimizers import PRECISION_OPTIONS
from benchmarks.training_quality.workloads import WORKLOADS

MIN_SPEEDUP = 0.5  # The longest run is twice the baseline's.


def get_loss(entries, optimizer_name):
    return np.mean(entries[optimizer_name]["losses"]) if optimizer_name in entries else None


def interpolate_step_count(curve, target_loss):
    """The run length that ends at `target_loss`, in log-log, or None if no run reaches it."""
    log_counts, log_losses = np.log(curve).T
    (indices,) = np.nonzero(log_losses <= np.log(target_loss))
    if not indices.size:
        return None
    pair = [indices[0], max(indices[0] - 1, 0)]
    return np.exp(np.interp(np.log(target_loss), log_losses[pair], log_counts[pair]))


def compute_speedup(name, entries, baseline="AdamW"):
    if baseline not in entries:
        return None
    step_count = interpolate_step_count(entries["auto"]["curve"], get_loss(entries, baseline))
    return MIN_SPEEDUP if step_count is None else WORKLOADS[name].step_count / step_count


def compute_speedups(name, entries):
    """Steps against AdamW, steps against Muon, and time against AdamW."""
    steps, seconds = compute_speedup(name, entries), entries.get("step_seconds")
    time = steps * seconds["AdamW"] / seconds["auto"] if seconds else None
    return [steps, compute_speedup(name, entries, "Muon"), time]


def format_speedup(speedup):
    if speedup is None:
        return ""
    return f"under {MIN_SPEEDUP}x" if speedup == MIN_SPEEDUP else f"{speedup:.2f}x"


def format_speedup_table(results):
    rows = []
    for is_held_out, label in ((False, "development"), (True, "held out")):
        group = {
            name: compute_speedups(name, entries)
            for name, entries in results.items()
            if WORKLOADS[name].is_held_out == is_held_out
        }
        rows += [[name, *map(format_speedup, speedups)] for name, speedups in group.items()]
        columns = [list(filter(None, column)) for column in zip(*group.values(), strict=True)]
        means = [
            f"**{compute_geometric_mean(x):.2f}x**" if len(x) == len(group) else "" for x in columns
        ]
        rows.append([f"**geometric mean, {label}**", *means])
    header = ["workload", "steps", "steps against Muon", "time"]
    return format_table(header, rows)


def format_loss_table(results, optimizer_names):
    """Each loss as a difference from tuned AdamW's."""
    rows = []
    for name, entries in results.items():
        baseline, losses = (
            get_loss(entries, "AdamW"),
            [get_loss(entries, x) for x in optimizer_names],
        )
        ratios = [None if loss is None else loss / baseline for loss in losses]
        cells = ["" if x is None else f"{x - 1:+.1%}" if x < 2 else f"{x:.1f}x" for x in ratios]
        rows.append([name, f"{baseline:.4g}", *cells])
    return format_table(["workload", "AdamW", *optimizer_names], rows)


def format_seed_table(results, optimizer_names):
    """The mean and the standard deviation over seeds, on the workloads that have the last name."""
    names = [name for name, entries in results.items() if optimizer_names[-1] in entries]

    def format_losses(losses):
        deviation = f" ± {np.std(losses, ddof=1):.3f}" if len(losses) > 1 else ""
        return f"{np.mean(losses):.3f}{deviation}"

    rows = [
        [optimizer, *(format_losses(results[name][optimizer]["losses"]) for name in names)]
        for optimizer in optimizer_names
    ]
    return format_table(["held-out loss", *names], rows)


def plot_speedups(results):
    figure = Figure(figsize=(7.5, 7.5), layout="constrained")
    axes = figure.subplots()
    speedups = [compute_speedup(name, x) for name, x in results.items()]
    bars = axes.barh(range(len(results)), np.subtract(speedups, 1), 0.7, left=1)
    axes.bar_label(bars, [*map(format_speedup, speedups)], padding=2, fontsize=8)
    names = [name + " (held out)" * WORKLOADS[name].is_held_out for name in results]
    axes.set_yticks(range(len(names)), names)
    axes.set(xscale="log", xlim=(0.3, 11), ylim=(len(names) - 0.4, -0.6))
    axes.set_xticks([0.5, 1, 2, 4, 8], ["0.5x", "1x", "2x", "4x", "8x"])
    axes.set_xlabel("times fewer steps for auto to reach tuned AdamW's held-out loss")
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=1)
    figure.savefig(DOCS_DIRECTORY / "images" / "auto_steps.png", dpi=100)


def publish_report(results):
    results = {name: results[name] for name in WORKLOADS if name in results}
    publish_result("auto", format_speedup_table(results))
    compared = ["auto", "auto, no horizon", "Muon", "Prodigy", "schedule-free"]
    compared = [name for name in compared if any(name in x for x in results.values())]
    publish_result("losses", format_loss_table(results, compared))
    matrix_names = ["AdamW", "Muon", "gx.muon", "gx.soap"]
    publish_result("matrix losses", format_seed_table(results, matrix_names))
    publish_result("compact losses", format_seed_table(results, ["AdamW", *PRECISION_OPTIONS]))
    plot_speedups(results)
