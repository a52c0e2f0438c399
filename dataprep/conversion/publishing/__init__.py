"""The driver's side of a conversion: the lock, the staging folder and the commit."""
