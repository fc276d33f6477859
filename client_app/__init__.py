"""The ClientApp: message handlers, and a node's own data and stored state."""
