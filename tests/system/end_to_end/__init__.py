"""A package, so that its shared processes stop when its tests end."""
