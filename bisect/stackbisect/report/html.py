"""Renders the templates in reports/templates. Every value is escaped."""

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from stackbisect.resources import shipped
from stackbisect.wording import count, duration


def render(template: str, **values: object) -> str:
    environment = Environment(
        loader=FileSystemLoader(shipped("reports/templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": duration, "counted": count}
    return environment.get_template(template).render(**values)
