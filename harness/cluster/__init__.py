"""Ray: its settings, its nodes, and the way that files reach them."""
