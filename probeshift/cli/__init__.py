"""Command-line interface: argument parsing, output and exit codes."""
