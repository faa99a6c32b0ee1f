"""What every operator is built from: the mechanism that runs it, keys, the random stream, layouts and checks."""
