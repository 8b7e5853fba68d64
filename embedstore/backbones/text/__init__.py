"""CLIP's text side. A few texts need neither torch nor open_clip, which take seconds to import."""

from embedstore.backbones.text.encoder import BATCH_SIZE, TextEncoder

__all__ = ["BATCH_SIZE", "TextEncoder"]
