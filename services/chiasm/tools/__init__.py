"""The commands that are not services. Each has a file or a folder here."""
