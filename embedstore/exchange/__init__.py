"""Moving vectors into and out of a store."""
