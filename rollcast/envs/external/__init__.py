"""Environments that run in another Python interpreter, as seen from the worker."""
