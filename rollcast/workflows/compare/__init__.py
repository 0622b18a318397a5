"""`rollcast compare`: two runs, or two policies of one run, episode by episode."""
