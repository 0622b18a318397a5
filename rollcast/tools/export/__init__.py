"""`rollcast export`."""
