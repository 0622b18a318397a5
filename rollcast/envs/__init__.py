"""Finding, building and wrapping environments."""
