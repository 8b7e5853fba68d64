"""Looking after a store, beside its running readers and writers."""
