"""The process that serves a model on the native link, and its supervision as a gateway's child."""
