"""The caller's side of a run: scheduling, the pool of actors, and the asyncio interface."""
