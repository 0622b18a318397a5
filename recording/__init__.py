"""The recorder and the run folder that it writes."""
