"""Our operators on the shards of a DTensor."""
