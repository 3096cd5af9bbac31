"""The routes, grouped by the clients that they serve."""
