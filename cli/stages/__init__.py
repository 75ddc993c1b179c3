"""Builds each stage of the pipeline from the settings."""
