"""Backbones of which a part has been trained: by prompts, adapters or otherwise."""
