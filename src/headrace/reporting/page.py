"""The HTML page that every report extends. Whatever is put into it is escaped."""

from headrace.version import __version__


def render_page(template: str, **values: object) -> str:
    from jinja2 import Environment, PackageLoader

    loader = PackageLoader(__package__, ".")
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template(template).render(values, version=__version__)
