"""What a run will play: its cases, its policies, and every check before it starts."""
