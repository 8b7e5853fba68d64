"""Transfer sets: the part of a gallery that resembles a task."""
