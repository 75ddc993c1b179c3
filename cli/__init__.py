"""Commands and settings: the one place that wires the parts together."""
