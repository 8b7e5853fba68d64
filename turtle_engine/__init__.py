"""Label discovery on cached features."""
