"""A call over WebSocket, which a client can resume on a new socket."""
