"""Batch sources: in-memory or memory-mapped arrays, and iterables of batches."""
