"""Scores an answer from its token probabilities."""
