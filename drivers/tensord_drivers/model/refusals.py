"""Why an operation is refused. Whoever catches one of these knows which operation to name."""


class RefusalError(Exception):
    """The reason is worded to follow the operation's name."""


class UnsupportedOperationError(RefusalError):
    """The operation may be sound, but cannot be expressed or run here."""


class MalformedError(RefusalError):
    """The operation contradicts itself or its tensors."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise MalformedError(reason)
