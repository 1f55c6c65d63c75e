"""Presets: short chains of the public stages."""
