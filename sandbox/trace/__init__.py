"""Turns a cell's events into what a run used, what it was denied, and fixes. It decides nothing."""
