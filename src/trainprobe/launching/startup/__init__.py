"""The folder that leads PYTHONPATH in the commands that a script starts."""
