"""The stages: the carrier they hand on, then one module for each term of the update."""
