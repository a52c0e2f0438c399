"""Trains, evaluates and runs Keras models on any reader."""
