"""Everyday words, to name clusters with and to stand for text queries."""

from importlib.resources import files


def built_in_vocabulary() -> list[str]:
    lines = (files(__package__) / "vocabulary.txt").read_text(encoding="utf-8").splitlines()
    return [
        word for line in lines if line and not line.startswith("#") for word in line.rstrip(",").split(", ")
    ]
