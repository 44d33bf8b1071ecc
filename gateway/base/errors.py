class UserError(Exception):
    """A mistake in how a command was started. Its message is one line that says what to do."""


class AlreadyPrinted(UserError):
    """A child process has printed the message itself, so the command only exits."""


def first_cause(error: BaseException) -> BaseException:
    """The exception that brought a task group down."""
    return first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
