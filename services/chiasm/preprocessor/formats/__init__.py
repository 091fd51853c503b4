"""Each file format's headers and pixels."""
