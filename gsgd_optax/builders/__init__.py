"""Making stages and presets from their maths, on top of `core` and `precision`."""
