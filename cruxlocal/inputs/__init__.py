"""Parsing and validating user input: tasks, documents, tables, tool schemas and configuration. No torch."""
