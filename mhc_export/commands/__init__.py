"""The steps of each command, in order. `mhc_export.cli` parses and prints around them."""
