"""Services: permitted routes, with a credential that the child never sees."""
