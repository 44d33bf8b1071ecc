"""WebSocket and WebRTC. They move messages and media, and know no particular dialect."""
