"""Stage 3: how far apart rounding may take them, and what becomes of those that are further."""
