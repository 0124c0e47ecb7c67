"""What only the ranks of a job together can show."""
