"""Features of voices and faces."""
