"""The commands of ``python -m dropout_ext``."""
