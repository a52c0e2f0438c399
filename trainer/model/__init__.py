"""The user's model: its file, its loss and metrics, its state, and what is exported."""
