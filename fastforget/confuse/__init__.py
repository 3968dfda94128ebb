"""Forgetting by gradient steps: CONFUSE, and protected steps."""
