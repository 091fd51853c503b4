"""The processes that open users' files, and that may die without harm."""
