"""Files, URLs and tables: the plumbing under sources, stores and outputs."""
