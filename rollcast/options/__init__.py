"""The options of a run, each declared once. `rollcast --help` reads them, so nothing here may import NumPy at once."""
