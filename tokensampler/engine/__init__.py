"""What runs a chain on rows of scores, for `Sampler` and `Generation` alike."""
