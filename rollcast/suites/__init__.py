"""Published benchmarks: each one's file, its fingerprints, and an adapter that needs nothing of Rollcast."""
