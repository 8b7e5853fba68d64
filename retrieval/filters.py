"""Conditions on a dataset's columns, such as label=cat, width>=200 or caption~beach."""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore import Dataset, InputError

_CONDITION = re.compile(r"([^=!<>~]+)(==|!=|<=|>=|=|<|>|~)(.*)", re.DOTALL)
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_TESTS = {
    "=": pc.equal,
    "!=": pc.not_equal,
    "<": pc.less,
    "<=": pc.less_equal,
    ">": pc.greater,
    ">=": pc.greater_equal,
}


def matching_rows(
    dataset: Dataset, where: str | Sequence[str], columns: Sequence[str] | None = None
) -> np.ndarray | None:
    """The rows that meet every condition, or None if there is none. Several `=` on a column are choices."""
    masks: dict[object, np.ndarray] = {}
    columns = columns or dataset.schema.names
    for number, condition in enumerate([where] if isinstance(where, str) else where):
        if not (match := _CONDITION.fullmatch(condition)):
            raise InputError(
                f"Write a condition as COLUMN, one of = != < <= > >= ~, and a value, not '{condition}'."
            )
        name, operator, value = match[1].strip(), match[2].replace("==", "="), match[3].strip()
        if name not in columns:
            raise InputError(f"'{dataset.name}' has no column '{name}'; it has {', '.join(columns)}.")
        try:
            mask = _test(dataset.column(name), operator, value).fill_null(operator == "!=").to_numpy()
        except (pa.ArrowException, UnicodeError):
            raise InputError(
                f"'{condition}' does not suit the column, which holds {dataset.column(name).type}."
            ) from None
        group = name if operator == "=" else number
        masks[group] = mask | masks.get(group, False)
    return np.flatnonzero(np.all(list(masks.values()), axis=0)) if masks else None


def _test(column: pa.ChunkedArray, operator: str, text: str) -> pa.ChunkedArray:
    if operator == "~":
        return pc.match_substring(column.cast(pa.string()), text, ignore_case=True)
    if operator[0] in "<>" and _NUMBER.fullmatch(text) and _holds_numbers_as_text(column):
        raise pa.ArrowTypeError  # as text, 9 would come after 10
    test = partial(_TESTS[operator], column)
    if pa.types.is_integer(column.type) and not re.fullmatch(r"-?\d+", text):
        return test(pa.scalar(text).cast(pa.float64()))
    return test(pa.scalar(text).cast(pa.int64() if pa.types.is_signed_integer(column.type) else column.type))


def _holds_numbers_as_text(column: pa.ChunkedArray) -> bool:
    """Dates and keys may still be compared with a year or a prefix."""
    is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    return is_text and (pc.mean(pc.match_substring_regex(column, r"^-?[0-9][0-9., ]*$")).as_py() or 0) >= 0.5
