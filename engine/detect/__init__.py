"""Scores an answer from the probabilities of its tokens, in one pass and with no second model."""

from .detector import TokenDetector
from .files import SHIPPED, load_detector, save_detector

__all__ = ["SHIPPED", "TokenDetector", "load_detector", "save_detector"]
