"""The MiniCPM-o demo's protocol."""
