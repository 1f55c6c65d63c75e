"""`auto` against tuned baselines, by held-out loss."""
