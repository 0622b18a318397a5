"""Model files and networks as policies."""
