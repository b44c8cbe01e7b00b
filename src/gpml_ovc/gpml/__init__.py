"""Learning a prior from past tasks. Only `GPML.adapt` needs botorch."""
