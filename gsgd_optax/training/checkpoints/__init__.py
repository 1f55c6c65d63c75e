"""Saving and resuming `fit`. This package needs the `checkpoint` extra."""
