"""The one logger that all of the library writes to."""

import logging

log = logging.getLogger("ringlet")
