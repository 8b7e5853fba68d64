"""The default label-discovery solver: plain functions on tensors. docs/discovery.md explains it."""
