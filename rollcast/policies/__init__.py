"""The policy interface, and the ways to load a policy."""
