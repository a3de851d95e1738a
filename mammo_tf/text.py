"""Escaping of user-supplied text."""


def escape_mathtext(text: str) -> str:
    """Escape dollar signs in `text`, which Matplotlib would parse as mathtext delimiters."""
    return text.replace("$", r"\$")
