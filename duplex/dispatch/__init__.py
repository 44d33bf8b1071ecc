"""Units on their way to a worker: the backlog, shedding, context rollover and failover."""
