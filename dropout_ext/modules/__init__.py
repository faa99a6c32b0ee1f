"""The nn.Modules. Their public home is the top of the package."""
