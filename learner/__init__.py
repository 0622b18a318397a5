"""The consumer's side: the feed, the replay buffer, and PPO."""
