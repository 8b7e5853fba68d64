"""Discovery over HTTP: jobs, and the review of their runs."""
