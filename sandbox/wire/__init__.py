"""Frames and the launch protocol, shared by a client and its launcher."""
