"""What a chat reply may be, and how it is read, whatever the protocol."""
