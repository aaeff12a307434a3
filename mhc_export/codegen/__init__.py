"""Generates the C++ project for a `Plan`, and builds it into a cached library."""
