"""Holds gate programs: a model's own formula for pre, post and C, as data."""
