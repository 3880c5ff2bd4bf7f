"""The one exception."""


class Error(RuntimeError):
    """A failure of rondel's. `code` is one of gRPC's canonical names, such as "InvalidArgument"."""

    __module__ = "rondel"

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"
