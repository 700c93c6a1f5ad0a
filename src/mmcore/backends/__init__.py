"""Back ends: from decoded media to raw scores, behind one protocol."""
