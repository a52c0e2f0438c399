"""What a conversion reads. `base` has the one protocol, and `opening` chooses who implements it.

`files` is for archives and folders, `ranges` for tables, datasets and plugins, `logged` for Delta
and Iceberg tables, `streams` for tables in memory, and `dataprep.spark.dataframe` for DataFrames.
"""
