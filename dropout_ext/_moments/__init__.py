"""Moment propagation: inference from means and variances, in place of sampled masks."""
