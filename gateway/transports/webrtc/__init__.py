"""A call over WebRTC: signalling, RTP in, paced speech out, and events on a data channel."""
