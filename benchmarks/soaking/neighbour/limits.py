"""The server's limits that no schema states, read from its own module so that a new one is tried too."""

from mtnlg_serve.api.transport import body_limits as limits

BODY, NESTING = limits.MAX_BODY_BYTES, limits.MAX_NESTING
FULL_BODY = BODY - 1024  # What one field can take, beside the rest of its request.
FULL_TEXT = limits.MAX_TEXT - 1024
COUNTS = sorted({x for name, x in vars(limits).items() if name.startswith("MAX_") and x < BODY})
