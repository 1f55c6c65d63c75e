"""The training loop. It knows only the optax interface and the accessors."""
