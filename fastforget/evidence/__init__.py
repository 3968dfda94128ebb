"""Evidence of whether unlearning worked: metrics, attacks and the report."""
