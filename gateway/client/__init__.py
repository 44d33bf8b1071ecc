"""Our own client, and the `call`, `check` and `replay` commands' work."""
