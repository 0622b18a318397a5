"""An actor's environments: the interface `EnvBatch`, and one file for each kind."""
