"""The errors that Embedstore raises on purpose. Each message names the cause and the cure."""


class EmbedstoreError(Exception):
    """Something went wrong that a traceback would not help to explain."""


class InputError(EmbedstoreError, ValueError):
    """The user's input is at fault."""


class DamagedStoreError(EmbedstoreError):
    """A file that the store has committed is missing, short or unreadable."""
