"""Formats for other programs and for pasting."""

from gpuwatch.report.formats.json import render_json
from gpuwatch.report.formats.markdown import render_markdown
from gpuwatch.report.formats.trace import render_trace

__all__ = ["render_json", "render_markdown", "render_trace"]
