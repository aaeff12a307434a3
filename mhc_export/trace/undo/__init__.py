"""Finds what a call changed in the user's model, and puts it back. Start at `backup.py`."""
