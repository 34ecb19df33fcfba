"""Checks and times attention beside other libraries, for `jitattn bench` and the tools. No part of it is public."""
