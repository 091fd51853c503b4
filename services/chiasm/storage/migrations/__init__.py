"""Alembic's scripts. A revision is the schema's version, counted from 1."""
