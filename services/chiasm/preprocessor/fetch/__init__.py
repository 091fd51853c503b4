"""From a URL to a file's bytes."""
