"""Help that names each value in plain capitals, where Typer would show its Python type."""

import re
from typing import Any

from typer.core import TyperCommand

_TYPE = re.compile(r" <(\S+)>$")
_METAVARS = {"path": "PATH", "int": "N", "float": "X"}


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(p.metavar or "" for p in self.params if p.param_type_name == "argument")]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for kind in ("argument", "option"):
            if rows := [_row(param, ctx) for param in self.get_params(ctx) if param.param_type_name == kind]:
                with formatter.section(f"{kind.title()}s"):
                    formatter.write_dl(rows)


def _row(param: Any, ctx: Any) -> tuple[str, str]:
    names, text = param.get_help_record(ctx)
    if param.param_type_name == "argument":
        return param.metavar, text
    own_name = param.opts[0].lstrip("-").upper()
    return _TYPE.sub(lambda found: f" {_METAVARS.get(found[1], own_name)}", names), text
