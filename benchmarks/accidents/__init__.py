"""What may happen to a run or a history, and what must hold afterwards."""
