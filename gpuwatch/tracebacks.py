"""Keeps gpuwatch's wrappers out of the script's tracebacks."""


def drop_own_frame(error: BaseException) -> None:
    """Takes the catching frame out of the traceback. From Python 3.11 on, a bare `raise` does not put it back."""
    if error.__traceback__:
        error.__traceback__ = error.__traceback__.tb_next
