"""Reads shards: datasets with our manifest, and bare RecordIO or TFRecord files of other tools."""
