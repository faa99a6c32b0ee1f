"""All that Dynamo and Inductor need from us. Importing this package loads neither."""

from . import inlining  # noqa: F401 (it registers a hook)
