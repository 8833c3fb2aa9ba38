"""The public functions."""

from cruxlocal.render.html import render_notebook_frame
from cruxlocal.results.analysis import register_html_renderer

register_html_renderer(render_notebook_frame)
