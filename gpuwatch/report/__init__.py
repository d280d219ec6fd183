"""Turns a diagnosis into HTML, terminal text, JSON, Markdown or a trace. Formats, and judges nothing."""
