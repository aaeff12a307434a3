"""Generates text from a file that was exported with `--kv-cache`, and writes what that needs."""
