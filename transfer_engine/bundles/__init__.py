"""A model bundle: a trained network, ready to deploy."""
