"""`chiasm serve`: every service on one machine, each in its own process."""
