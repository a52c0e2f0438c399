"""The user's model: its file, its loss and metrics, its weights, and its SavedModel."""
