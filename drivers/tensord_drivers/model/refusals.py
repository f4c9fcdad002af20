"""Why an operation is refused. Whoever catches one of these knows which operation to name."""


class RefusalError(Exception):
    """The reason is worded to follow the operation's name."""

    def detached(self) -> "RefusalError":
        """A copy to keep. The traceback would hold the model's file for as long."""
        return type(self)(*self.args)


class UnsupportedOperationError(RefusalError):
    """The operation may be sound, but cannot be expressed or run here."""


class MalformedError(RefusalError):
    """The operation contradicts itself or its tensors."""


MISFIT_ERRORS = (LookupError, TypeError, ValueError, ArithmeticError)
"""What plain code raises when an operand or an attribute is not of the kind or the rank that it should be."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise MalformedError(reason)
