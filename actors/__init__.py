"""What runs inside a rollout actor."""
