"""`rollcast compare`."""
