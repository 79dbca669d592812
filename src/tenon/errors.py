"""The exceptions that Tenon raises on purpose. Every one is a `TenonError`."""


class TenonError(Exception):
    """A refusal. Its message names the cause and the remedy, and is fit to show to a user as it is."""


class PromptTooLong(TenonError):
    """Has a type of its own because programs act on it: they shorten the history and ask again."""

    def __init__(self, tokens: int, context: int) -> None:
        super().__init__(tokens, context)
        self.tokens, self.context = tokens, context

    def __str__(self) -> str:
        return (
            f"The prompt has {self.tokens} tokens, but the context holds {self.context}. "
            "Shorten the prompt, or load the model with a larger context."
        )
