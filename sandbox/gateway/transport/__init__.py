"""Connections and HTTP messages, for the proxy and for services."""
