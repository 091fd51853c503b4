"""What is kept for good: rows in SQL, and bytes in an object store."""
