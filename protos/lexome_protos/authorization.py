"""The gRPC metadata that carries a token."""

import re

from lexome_protos.errors import InvalidInputError


def build_authorization_header(token: str) -> tuple[str, str]:
    """Return the metadata key and value for `token`.

    Raises:
        InvalidInputError: `token` cannot be sent as metadata. gRPC's own error for that would print the token.
    """
    if not isinstance(token, str) or not re.fullmatch("[!-~]+", token):
        raise InvalidInputError("a token must be printable ASCII without spaces")
    return "authorization", f"Bearer {token}"
