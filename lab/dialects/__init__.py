"""The wire formats, and the routes that lead to them.

Outside this package, only `routes`, `vendors`, `client` and `wire` are imported.
"""
