"""Turns a Monte Carlo prediction into a plain module, with none of the model's Python in it.

`build` makes the module. It is not imported here, because it loads PyTorch's tracer.
"""
