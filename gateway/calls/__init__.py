"""A live call: its worker connection, picture work, outbox and statistics, and the registry of calls."""
