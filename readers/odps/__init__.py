"""ODPS (MaxCompute) tables, through pyodps and its Arrow tunnel.

`reader` and `upload` are the two directions. `catalog` plans a table's partitions, `sql` runs
statements, and `download` gets the rows of either. `service` owns the client, its retries and its
errors, and `types` corrects what pyodps makes of each column type.
"""

from readers.errors import require

require("odps", "odps")

from readers.odps.reader import OdpsReader  # noqa: E402

__all__ = ["OdpsReader"]
