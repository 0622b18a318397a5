"""The consumer's side of the feed: opening parcels, the replay buffer, and PPO."""
