"""Microphone and camera to units and turns."""
