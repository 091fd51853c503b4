"""The families whose preprocessing and towers are Chiasm's own."""
