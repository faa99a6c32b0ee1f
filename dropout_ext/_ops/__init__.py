"""One file for each operator. docs/architecture.md says how to add one."""

from . import inlining  # noqa: F401 (it registers a hook)
