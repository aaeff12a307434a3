"""Fits a translated model to the runtime that `--target` names."""
