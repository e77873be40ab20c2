"""Sessions, the inbox, the audit reader and the embedded server."""
