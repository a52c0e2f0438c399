"""ODPS (MaxCompute) tables, through pyodps and its Arrow tunnel.

`service` owns the client, its retries and its errors; `types` the corrections to what pyodps
makes of each column type; `reader` and `upload` the two directions.
"""

from readers.errors import require

require("odps", "odps")

from readers.odps.reader import OdpsReader  # noqa: E402

__all__ = ["OdpsReader"]
