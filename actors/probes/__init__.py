"""Short trials, made before a run, that find out how an environment and a policy behave."""
