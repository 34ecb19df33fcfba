"""From a call to its launches: checks, selection, the table of prepared calls, and the torch operators."""
