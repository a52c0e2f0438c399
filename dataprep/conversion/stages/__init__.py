"""Writes records into parts, then shuffles and packs the parts into shards."""
