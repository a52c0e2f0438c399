"""Lists tars and zips, and the archives inside them. File readers and table readers both use it."""
