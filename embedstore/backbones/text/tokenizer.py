"""CLIP's byte-pair encoding. It gives the tokens of open_clip's SimpleTokenizer."""

import gzip
import html
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import ftfy
import numpy as np
import regex

from embedstore.backbones.open_clip_files import open_clip_file

MERGES = 48_894
CACHED_WORDS = 100_000
START, END, WORD_END = "<start_of_text>", "<end_of_text>", "</w>"

_WORD = regex.compile(
    rf"{START}|{END}|'(?:[stmd]|re|ve|ll)|\p{{L}}+|\p{{N}}|[^\s\p{{L}}\p{{N}}]+", regex.IGNORECASE
)
# The vocabulary spells a visible byte as itself, and the others as the characters from 256 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_LETTERS = {byte: chr(byte) for byte in _VISIBLE} | {
    byte: chr(code) for code, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)), 256)
}


class Tokenizer:
    def __init__(self, context_length: int) -> None:
        self._context_length = context_length
        lines = gzip.decompress(open_clip_file("bpe_simple_vocab_16e6.txt.gz").read_bytes()).decode()
        merges = lines.split("\n", MERGES + 1)[1:-1]
        self._ranks = {merge: rank for rank, merge in enumerate(merges)}
        letters = [letter + end for end in ("", WORD_END) for letter in _LETTERS.values()]
        pieces = [*letters, *(merge.replace(" ", "") for merge in merges), START, END]
        self._ids = {piece: number for number, piece in enumerate(pieces)}
        self._ids_of = lru_cache(CACHED_WORDS)(self._encode_word)

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """(texts, context length), padded with zeros. A longer text is cut."""
        tokens = np.zeros((len(texts), self._context_length), np.int64)
        for row, text in zip(tokens, texts, strict=True):
            clean = " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split()).lower()
            ids = [number for word in _WORD.findall(clean) for number in self._ids_of(word)]
            ids = [self._ids[START], *ids[: self._context_length - 2], self._ids[END]]
            row[: len(ids)] = ids
        return tokens

    def _encode_word(self, word: str) -> list[int]:
        if word in (START, END):
            return [self._ids[word]]
        pieces = [_LETTERS[byte] for byte in word.encode()]
        pieces[-1] += WORD_END
        while known := [pair for pair in map(" ".join, pairwise(pieces)) if pair in self._ranks]:
            left, right = min(known, key=self._ranks.__getitem__).split(" ")
            merged: list[str] = []
            for piece in pieces:
                if piece == right and merged[-1:] == [left]:
                    merged[-1] += piece
                else:
                    merged.append(piece)
            pieces = merged
        return [self._ids[piece] for piece in pieces]
