"""The functions behind the public names, and behind the commands."""
