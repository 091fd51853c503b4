"""A request's way through a preprocessor: load, plan, encode."""
