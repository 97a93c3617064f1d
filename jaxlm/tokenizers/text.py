"""Text as every back end can take it."""


def well_formed(text: str) -> str:
    """The text with each lone surrogate, which JSON allows and UTF-8 cannot hold, as U+FFFD."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text
