"""Workers' slots and the queue, kept in memory, in a parent process or in Valkey."""
