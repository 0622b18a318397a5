"""Sampling for engines that step a whole batch at once, with no Python work for each episode."""
