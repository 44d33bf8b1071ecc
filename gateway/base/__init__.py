"""What every other package may use: errors and end reasons, settings, logs, metrics and tasks."""
