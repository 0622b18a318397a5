"""`rollcast view`: run folders in a browser."""
