"""The value passed between stages, stage state, sharding, tree math and validation."""
