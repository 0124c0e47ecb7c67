"""Files that other programs, and people, write."""
