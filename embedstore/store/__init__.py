"""The content-addressed feature store. docs/store-format.md describes it on disk."""
