"""Checks that need a server's package. test_plugins.py runs each file in that server's own environment."""
