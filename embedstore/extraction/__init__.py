"""Computing the vectors that the store lacks."""
