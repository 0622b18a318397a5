"""What a sampler's steps are turned into: episodes, fragments and video frames."""
