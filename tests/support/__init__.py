"""What several tests share. Tests, and the processes that they start, import it as `support`."""
