"""What one request may ask for, and the refusals. docs/service.md states each limit."""

from embedstore.errors import EmbedstoreError, InputError

BODY_BYTES = 64 * 2**20
BODY_BYTES_IN_FLIGHT = 8 * BODY_BYTES
BODY_PAUSE_SECONDS = 30
JSON_VALUES = 250_000  # parsed, an empty list is twenty times its size in a body
REQUESTS_IN_FLIGHT = 512
BATCH = 256
QUEUE = 2048  # inputs that wait for one model
IMAGE_PIXELS = 64_000_000
REQUEST_PIXELS = 1_000_000_000
TEXT_LENGTH = 10_000
HASHES = 100_000
HITS = 5000
URLS = 32
URLS_IN_FLIGHT = 64
URL_BYTES = 16 * 2**20
URL_SECONDS = 20
WAITING_JOBS = 32


class RefusalError(InputError):
    """Any other InputError is a 400."""

    status = 400


class UnauthorizedError(RefusalError):
    status = 401


class ForbiddenError(RefusalError):
    status = 403


class NotFoundError(RefusalError):
    status = 404


class ConflictError(RefusalError):
    status = 409


class TooLargeError(RefusalError):
    status = 413


class BusyError(RefusalError):
    status = 429


class UnavailableError(EmbedstoreError):
    status = 503
