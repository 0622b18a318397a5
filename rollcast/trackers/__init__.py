"""The sinks that send a run to an experiment tracker."""
