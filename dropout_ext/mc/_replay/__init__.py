"""Draws samples quickly.

The `Recorder` notes the operators of one pass that depend on a mask. `Replay` runs those for a chunk of samples at a
time, after `optimised` has prepared their weights and with `batching`'s rule for each operator.
"""
