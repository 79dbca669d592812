"""The one exception that Tenon raises on purpose."""


class TenonError(Exception):
    """A refusal. Its message names the cause and the remedy, and is fit to show to a user as it is."""
