"""Stage 2: how far apart the paired values are."""
