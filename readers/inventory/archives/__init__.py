"""Lists the files in a tar or a zip, and reads a zip's members."""
