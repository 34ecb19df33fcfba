"""Adapters for model libraries and servers. Importing this package imports none of them."""
