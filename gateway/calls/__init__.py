"""A live call: its worker connection, image work, outbox and statistics, and the registry of calls."""
