"""Reading files' headers and pixels, in worker processes that may die without harm."""
