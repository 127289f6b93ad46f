"""Calls, tokens and dollars."""
