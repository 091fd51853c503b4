"""`chiasm verify`: whether a machine, or a deployment, gives right answers."""
