"""Records, findings and errors: the vocabulary of every other package."""
