"""The linear algebra of the built-in matrix stages, on stacks of matrices."""
