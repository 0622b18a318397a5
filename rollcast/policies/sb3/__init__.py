"""Stable-Baselines3 agents, loaded without running their pickled code."""
