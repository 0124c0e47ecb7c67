"""The browser interface. Its script is built from `frontend/`, and asks a subject for data."""
