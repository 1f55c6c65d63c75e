"""Parameter roles and axes, stacking by shape, and batched linear algebra."""
