"""`--attention-backend jitattn` in SGLang. It starts at `registering`."""
