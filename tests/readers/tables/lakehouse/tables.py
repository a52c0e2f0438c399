"""A Delta and an Iceberg table behind one interface, each written and scanned by its library."""

import pyarrow as pa

ROWS_PER_DAY = 4


def days(first, end, value=0):
    ids = range(first * ROWS_PER_DAY, end * ROWS_PER_DAY)
    return pa.table(
        {
            "id": ids,
            "v": [value] * len(ids),
            "ds": [f"202403{n // ROWS_PER_DAY + 1:02}" for n in ids],
        }
    )


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


class DeltaTable:
    def __init__(self, folder, root, s3=None):
        self.path = f"{root}/delta"
        self._options = s3 and {
            "endpoint_url": s3["endpoint_url"],
            "allow_http": "true",
            "region": "us-east-1",
            "access_key_id": s3["key"],
            "secret_access_key": s3["secret"],
        }

    @property
    def table(self):
        import deltalake

        return deltalake.DeltaTable(self.path, storage_options=self._options)

    def append(self, rows, mode="append", **options):
        import deltalake

        options |= {"partition_by": ["ds"], "storage_options": self._options, "mode": mode}
        deltalake.write_deltalake(self.path, rows, **options)

    def overwrite(self, rows, where):
        self.append(rows, "overwrite", predicate=where)

    def append_wider(self, rows):
        self.append(rows, schema_mode="merge")

    def delete(self, where):
        self.table.delete(where)

    def compact(self):
        self.table.optimize.compact()
        self.table.create_checkpoint()

    def snapshot(self):
        return self.table.version()

    def scan(self):
        return by_id(pa.table(self.table.scan()).to_pylist())


class IcebergTable:
    def __init__(self, folder, root, s3=None):
        from pyiceberg.catalog.sql import SqlCatalog

        self.settings = {"uri": f"sqlite:///{folder}/catalog.db", "warehouse": root}
        if s3:
            self.settings |= {"s3.endpoint": s3["endpoint_url"], "s3.region": "us-east-1"}
            self.settings |= {"s3.access-key-id": s3["key"], "s3.secret-access-key": s3["secret"]}
        self.catalog = SqlCatalog("lake", **self.settings)
        self.catalog.create_namespace("db")
        self.table = self.catalog.create_table("db.t", days(0, 1).schema)
        self.table.update_spec().add_identity("ds").commit()
        self.path = self.table.location()

    def append(self, rows):
        self.table.append(rows)

    def overwrite(self, rows, where):
        self.table.overwrite(rows, where)

    def append_wider(self, rows):
        self.table.update_schema().union_by_name(rows.schema).commit()
        self.append(rows)

    def delete(self, where):
        self.table.delete(where)

    def compact(self):
        self.table.overwrite(self.table.scan().to_arrow())

    def snapshot(self):
        return self.table.current_snapshot().snapshot_id

    def scan(self):
        return by_id(self.table.scan().to_arrow().to_pylist())


def history(table):
    """Change a table in each way that users do, and yield after each change."""
    yield table.append(days(0, 3))
    yield table.append(days(2, 3).set_column(0, "id", pa.array(range(100, 104))))
    yield table.overwrite(days(1, 2, value=1), "ds = '20240302'")
    yield table.delete("id = 2")
    yield table.compact()
    yield table.append_wider(days(3, 4).append_column("w", pa.array([5, 6, 7, 8])))
