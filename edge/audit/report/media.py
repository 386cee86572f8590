"""Rendering of self-contained HTML pages, with all text escaped and scripts disabled."""

import base64
import io
from typing import Any

import jinja2
import soundfile

from edge.audit.corpus import SAMPLE_RATE
from models_onnx.arrays import Floats


def render_page(template_name: str, package: str = "edge.audit", /, **values: Any) -> bytes:
    """Render the template `template_name` of `package` as UTF-8. It may extend base.html."""
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in (package, "edge.audit")])
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    html = environment.get_template(template_name).render(values)
    return html.encode(errors="backslashreplace")


def encode_audio_uri(samples: Floats) -> str:
    file = io.BytesIO()
    soundfile.write(file, samples.clip(-1, 1), SAMPLE_RATE, format="MP3")
    return "data:audio/mpeg;base64," + base64.b64encode(file.getvalue()).decode()
