"""Checks an answer against evidence."""
