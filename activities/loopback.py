"""Tells this machine's addresses from others."""

import ipaddress
from urllib.parse import urlsplit


def is_loopback(address: str) -> bool:
    """For a host with or without a port, as a URL would have it."""
    try:
        host = urlsplit(f"//{address}").hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
