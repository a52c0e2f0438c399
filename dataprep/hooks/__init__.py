"""Finds the user's hook, loads it, and records what it used."""
