"""From a model's name to a space, and from a space to a network."""
