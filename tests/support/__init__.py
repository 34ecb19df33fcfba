"""What the numerical tests share. Start at `check.check`."""
