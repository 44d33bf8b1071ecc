class Refusal(Exception):
    """Something a client asked for that cannot be done. It costs that request and nothing else."""

    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.code, self.message, self.param = code, message, param
