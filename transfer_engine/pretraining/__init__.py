"""Self-supervised pretraining, contrastive and masked at once (Park et al., arXiv 2305.00729)."""
