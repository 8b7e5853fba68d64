"""Image sources, backbones, the extractor and the feature store."""
