"""Settings of the pauses stage."""

from .group import Group


class PauseSettings(Group):
    pass
