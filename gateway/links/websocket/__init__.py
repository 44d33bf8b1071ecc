"""What the links to WebSocket servers share: the connection, two base classes, and ways to count units."""
