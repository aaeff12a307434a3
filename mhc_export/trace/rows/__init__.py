"""Proves from a traced graph that each row of a batch gets the result that it would get alone.

A server may join requests only then, and no trial can show it: a cap on the tokens of an expert
acts only on large batches. So `follower.py` follows the batch axis through every operator, with
the help of `rules.py`. Whatever it cannot follow is not proven.
"""
