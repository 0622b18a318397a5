"""Environments that are pure JAX functions, as in gymnax and Brax. JAX is imported only when one is used."""
