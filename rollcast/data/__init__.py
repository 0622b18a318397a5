"""Records, layouts and groups: what travels between the parts. No I/O."""
