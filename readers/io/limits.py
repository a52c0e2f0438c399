"""Sizes past which a file is refused instead of read. docs/format.md lists them for users."""

MAX_RECORD_BYTES = 1 << 30
# pyrecordio's chunks reach 32 MiB. Our writer stores a larger block without compressing it.
MAX_INFLATED_CHUNK_BYTES = 256 << 20
MAX_RECORDS_PER_CHUNK = 1 << 24
MAX_MANIFEST_BYTES = 1 << 30
MAX_TAR_HEADER_BYTES = 16 << 20
MAX_LINK_DEPTH = 40
# How many archives deep a file may lie under --nested, the outermost included.
MAX_ARCHIVE_DEPTH = 4
# Past the first figure, an archive may inflate to the second times its own size.
INFLATION_ALLOWANCE_BYTES = 1 << 30
MAX_INFLATION_RATIO = 500
