"""The fused operators. Each file holds one: its reference, its checks and its registration."""
