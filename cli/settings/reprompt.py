"""Settings of the reprompt stage."""

from .group import Group


class RepromptSettings(Group):
    pass
