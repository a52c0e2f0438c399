"""Readers whose records are whole files: those in tars, in zips and in folders."""
