"""Rendering of self-contained HTML pages from Jinja templates that extend page.html."""

import base64
import io
from pathlib import Path

import jinja2
from matplotlib.figure import Figure


def encode_data_url(content: bytes, image_subtype: str) -> str:
    """Return `content` as a data URL of the media type image/`image_subtype`."""
    return f"data:image/{image_subtype};base64,{base64.b64encode(content).decode()}"


def encode_figure(figure: Figure) -> str:
    """Return `figure` as an SVG data URL."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return encode_data_url(buffer.getvalue(), "svg+xml")


def render_template(template_name: str, **context: object) -> str:
    """Render the template `template_name` with the variables in `context`, which are HTML-escaped."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(template_name).render(context)
