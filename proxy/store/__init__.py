"""Keeps verdicts and feedback, in SQLite or in Redis."""

from .location import DEFAULT_LOCATION, open_store, read_labelled
from .record import Record
from .store import Store

__all__ = ["DEFAULT_LOCATION", "Record", "Store", "open_store", "read_labelled"]
