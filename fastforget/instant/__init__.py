"""Training-free trigger removal: InstantForget, and the gated restore."""
