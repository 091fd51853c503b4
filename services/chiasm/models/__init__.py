"""Everything that differs between model families. docs/models.md says how to add one."""
