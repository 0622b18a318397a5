"""Records and rules, free of I/O."""
