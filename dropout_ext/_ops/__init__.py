"""One file for each operator. docs/architecture.md says how to add one."""
