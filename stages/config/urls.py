"""A URL may hold a secret, so it is stored and shown without its user, password, query and fragment."""

import re

STORED = "#stored"  # Ends a URL that only a run folder names. Such a URL is never fetched.


class Url(str):
    """Reads as the URL without its secrets, in whatever message or file it lands. Only `whole` has them."""

    whole: str

    def __new__(cls, text: str) -> "Url":
        url = super().__new__(cls, re.sub(r"(?s)(?<=://)(?:[^/?#]*@)?([^?#]*).*", r"\1", text))
        url.whole = getattr(text, "whole", text)
        return url


def without_secrets(message: str) -> str:
    return re.sub(r"://\S+", lambda found: Url(found[0]), message)
