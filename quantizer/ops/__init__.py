"""What is known of each op: the op table, and what follows from it."""
