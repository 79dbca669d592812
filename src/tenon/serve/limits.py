"""What one request may ask of the server. The manual states each of these."""

HEADER_BYTES = 64 * 2**10  # with the request line
BODY_BYTES = 8 * 2**20
MEDIA_BODY_BYTES = 64 * 2**20  # if the model reads pictures or sounds; its texts must still fit BODY_BYTES
BODY_SECONDS = 60.0  # for the whole body to arrive
FETCH_SECONDS = 20.0  # for all that a request names by address
FETCH_REDIRECTS = 4
JSON_DEPTH = 64
CHOICES = 128  # `n`, times the number of prompts
STOP_STRINGS = 16
STOP_CHARACTERS = 256  # in each
