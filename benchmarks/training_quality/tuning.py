"""Local search over the grid of each setting, in batches of trials."""

import random

from benchmarks.training_quality.optimizers import GRIDS


def shift_settings(settings, offsets):
    shifted = dict(settings)
    for name, offset in offsets.items():
        index = GRIDS[name].index(settings[name]) + offset
        shifted[name] = GRIDS[name][min(max(index, 0), len(GRIDS[name]) - 1)]
    return shifted


def get_best_trial(trials):
    return min(trials, key=lambda trial: trial["loss"])


def list_neighbors(settings, names):
    return [shift_settings(settings, {name: offset}) for name in names for offset in (1, -1)]


def list_untried_neighbors(trials, names):
    """An empty list means that the best trial is a local optimum along every setting."""
    tried = [trial["settings"] for trial in trials]
    return [s for s in list_neighbors(get_best_trial(trials)["settings"], names) if s not in tried]


def propose_settings(trials, start, names, count):
    """Return `count` untried settings: the best trial's neighbors first, then distant ones."""
    best = get_best_trial(trials)["settings"] if trials else start
    # A value that no trial has had comes first, so one trial at a time is coordinate descent.
    seen = {item for trial in trials for item in trial["settings"].items()}
    candidates = [best, *sorted(list_neighbors(best, names), key=lambda s: s.items() <= seen)]
    candidates += [shift_settings(best, {"learning_rate": step}) for step in (2, -2, 4, -4)]
    rng = random.Random(len(trials))
    candidates += [
        shift_settings(best, {name: round(rng.gauss(0, 1)) for name in names})
        for _ in range(10 * count)
    ]
    tried, proposals = [trial["settings"] for trial in trials], []
    for settings in candidates:
        if settings not in tried and settings not in proposals:
            proposals.append(settings)
    return proposals[:count]
