"""Wrappers around any optimizer, and the accessors that read any optimizer's state."""
