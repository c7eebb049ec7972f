"""The errors that Foredraft raises on purpose. Commands print them as one line."""


class ForedraftError(Exception):
    """Base of every error whose message is written for the user."""


class InputError(ForedraftError, ValueError):
    """A prompt, option, spec or file is wrong."""


class UnsupportedModelError(InputError):
    """A backend does not wholly understand a model; the message says what it doesn't."""


class ModelError(ForedraftError, RuntimeError):
    """The target failed: NaN logits, or no memory left."""


class DrafterError(ForedraftError, RuntimeError):
    """A drafter raised or returned a bad tree; the message names it."""
