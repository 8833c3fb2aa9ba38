"""The command line: one module per command. Typer takes command names and help from each function."""
