"""Workers' slots and the waiting line, kept in memory, in a parent process or in Valkey."""
