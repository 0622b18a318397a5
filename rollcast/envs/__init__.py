"""Environments: finding and building them, and each kind of `EnvBatch` that steps them."""
