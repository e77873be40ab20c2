"""Every fixed limit. Together they keep a session inside Temporal's own. Sizes are bytes of UTF-8."""

KB = 1024

NAME = 64
SESSION_ID = 128
WORKFLOW_ID = 255

MESSAGE = 256 * KB
VARIABLES = 128 * KB
QUEUED_MESSAGES = 100
QUEUED_BYTES = 512 * KB
REMEMBERED_MESSAGES = 1000
REMEMBERED_REPLIES = 256 * KB

PLAN = 512 * KB
CALLS_PER_STEP = 500
RESULT = 32 * KB
"""A longer result is stored outside history."""
PREVIEW = 8 * KB
CITATIONS = 20
TRANSCRIPT = 640 * KB
"""The most that crosses to a child or to the next run."""
UNKNOWN_CALLS = 128 * KB
"""With more than this unresolved, a session takes no new turn."""
BYTES_PER_TASK = 1536 * KB
HISTORY_EVENTS = 30_000
HISTORY_BYTES = 24 * KB * KB
"""No new work starts beyond this, which leaves room for the results of what is running."""

SIGNAL = 16 * KB
SIGNALS_PER_REQUEST = 1000
REQUESTS_PER_CALL = 10
NOTED_REFUSALS = 100

FILE = 8 * KB * KB
FILE_VALUES = 500_000
"""Counted with aliases expanded."""
NESTING = 40
TEMPLATE_OUTPUT = 512 * KB

CHOICES = 30
"""With more, a model is offered a shortlist."""
