"""Stage 6: one report, which the verdict, the tables and the viewer read."""
