"""Model files: the archive, the schema of stored names, and validation on load."""
