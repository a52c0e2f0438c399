"""Reads and writes ODPS (MaxCompute) tables, through pyodps and its Arrow tunnel.

`reader` reads and `upload` writes. `catalog` lists and counts a table's partitions, `sql` runs
statements, and `download` fetches the rows of either. `service` owns the client, its retries and
its errors, and `types` maps column types to Arrow.
"""

from readers.errors import require

require("odps", "odps")

from readers.odps.reader import OdpsReader  # noqa: E402

__all__ = ["OdpsReader"]
