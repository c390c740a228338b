"""Delta and Iceberg tables. Their own libraries read the log, and the files are read as any Parquet files."""
