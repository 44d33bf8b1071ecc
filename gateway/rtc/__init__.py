"""WebRTC parts that the server and the client share."""
