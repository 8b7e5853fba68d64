"""Task-oriented knowledge transfer (Vemulapalli et al., arXiv 2311.18237), and its baselines."""
