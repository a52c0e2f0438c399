"""Decides what a conversion must do: lists the source, and cuts it into tasks."""
