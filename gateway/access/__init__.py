"""Who may call, with which key or client secret, and on what terms a call starts."""
