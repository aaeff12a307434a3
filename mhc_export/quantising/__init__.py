"""Rounds the matrices of an exported file to 4 bits, and leaves its mHC nodes as they are."""
