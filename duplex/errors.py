class CallError(Exception):
    """Something that cannot be done, with a code for the client. Whoever catches it decides what it ends."""

    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.code, self.message, self.param = code, message, param
