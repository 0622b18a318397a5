"""Policies behind a socket: the openpi protocol, its client and its server."""
