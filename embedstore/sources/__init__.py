"""Where images come from: folders, archives, Parquet files and lists, on a disk or at a URL."""
