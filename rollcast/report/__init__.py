"""From results to people: the terminal, tables, plots and the page."""
