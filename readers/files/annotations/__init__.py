"""`--annotations`: finds the files that describe a source, reads them, and joins them by name."""
