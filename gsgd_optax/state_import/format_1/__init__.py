"""The pass that rewrites a source of format 1 in today's layout."""
