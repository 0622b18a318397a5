"""Whole jobs built on rollouts and run folders."""
