"""Rewrites a prompt into the form that the model reads best."""
