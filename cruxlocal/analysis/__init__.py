"""The crux-finding method, one stage per module."""
