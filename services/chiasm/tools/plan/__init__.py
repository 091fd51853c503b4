"""`chiasm plan`: what to deploy for a load."""
