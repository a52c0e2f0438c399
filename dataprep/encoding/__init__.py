"""Turns values into Examples: `rows` a dict at a time, `columns` an Arrow batch at a time.

Nothing is imported here, so that encoding dicts loads neither numpy nor pyarrow.
"""
