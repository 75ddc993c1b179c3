"""Settings of the embedded stage."""

from .group import Group


class EmbeddedSettings(Group):
    model: str | None = None
    """The model to serve on the embedded backend, or to ask on a remote one."""
