"""Adapting a trained classifier to images unlike those that it learnt from."""
