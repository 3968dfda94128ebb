"""Data sets, small models, the demo and the papers' experiments."""
