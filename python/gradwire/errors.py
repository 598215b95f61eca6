"""The exceptions that gradwire raises."""


class Error(Exception):
    """The base of every gradwire error."""


class FormatError(Error):
    """The bytes are damaged, truncated, wrongly signed or not a gradwire message."""


class EndOfStream(FormatError, EOFError):
    """A file has no further message. Users catch it as an `EOFError`."""

    def __str__(self) -> str:
        return "the file has no message left to read: it is empty, or at its end"


class LimitError(Error):
    """A message needs more than `limits=` allows, or memory has run out."""


class GraphError(Error):
    """A value or a graph cannot travel, or cannot be rebuilt with the same gradients."""


class LinkError(Error):
    """A peer is gone, refused the connection or reported a failure."""


class LinkTimeout(LinkError):
    """A peer did not answer in time."""
