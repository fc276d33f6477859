"""How it is learned: one module per algorithm, and what they share. Never imports torch."""
