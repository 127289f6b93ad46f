"""What decides a run: roles, gates, breakers and the month's budget."""
