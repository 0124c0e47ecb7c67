"""Stage 1: which module, call and result of the suspect is which of the reference."""
