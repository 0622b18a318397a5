"""`make_vec` and the Driver, where the caller chooses the actions."""
