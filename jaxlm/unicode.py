"""What every layer needs of Unicode."""

import numpy as np
from jaxtyping import UInt32


def well_formed(text: str) -> str:
    """The text with each lone surrogate, which JSON allows and UTF-8 cannot hold, as U+FFFD."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def code_points(text: str) -> UInt32[np.ndarray, " characters"]:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
