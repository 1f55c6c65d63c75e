"""How optimizer state and 16-bit weights are stored."""
