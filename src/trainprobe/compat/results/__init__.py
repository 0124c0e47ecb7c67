"""The commands of msprobe and their result files, with the verdicts of the one engine."""
