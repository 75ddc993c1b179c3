"""Settings of the evaluator stage."""

from .group import Group


class EvaluatorSettings(Group):
    pass
