"""Scores an answer from the probabilities of its tokens, in one pass and with no second model."""

from .categories import categorise
from .detector import EARLIER_DEFAULTS, SHIPPED, TokenDetector, load_detector, save_detector
from .probabilities import four_features

__all__ = [
    "EARLIER_DEFAULTS",
    "SHIPPED",
    "TokenDetector",
    "categorise",
    "four_features",
    "load_detector",
    "save_detector",
]
