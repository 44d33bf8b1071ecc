"""For media that flows in real time: RTP clocks and paced playout."""
