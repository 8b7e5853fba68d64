"""What a vision transformer's layers hold, after Park et al. (arXiv 2305.00729)."""
