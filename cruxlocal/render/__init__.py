"""Terminal, Markdown, CSV and HTML output of results. Does not import torch."""
