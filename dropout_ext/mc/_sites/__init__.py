"""Finds a model's dropout, by running the model while watching it.

A `Pass` is one such run. Its `Sandbox` answers each read of a ``training`` flag and undoes whatever the run changes,
and its `Observer` sees each operator. `search` compares passes to learn which reads switch on dropout and nothing else.
"""
