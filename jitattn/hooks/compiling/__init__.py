"""Hooks under torch.compile. An operator takes no function, so they are taken apart, and put together inside it.

Importing `dynamo` or `parts` imports Dynamo, which takes a second.
"""
