"""Rendering a report: one file that opens offline, in which whatever came from the user stays text."""

from collections.abc import Callable, Mapping
from typing import Any

import jinja2

from embedstore.reports.charts import colour


def render(package: str, template: str, filters: Mapping[str, Callable[..., str]], **values: Any) -> str:
    """`template` lies in that package's `templates` folder, and may extend page.html.jinja."""
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in (package, __package__ or "")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"count": "{:,}".format, "percent": "{:.1%}".format, "colour": colour, **filters}
    return templates.get_template(template).render(values)
