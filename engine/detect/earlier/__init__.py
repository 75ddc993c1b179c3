"""The inputs of earlier default detectors.

Users' detector files and stored labels are made of these, so their definitions never change.
"""
