"""Upgrades what earlier releases stored, so that no other module asks which release wrote it."""
