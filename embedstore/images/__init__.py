"""From files to pixels. Nothing here imports torch."""
