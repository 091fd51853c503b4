"""Everything that differs between model families. docs/adding-a-family.md says how to add one."""
