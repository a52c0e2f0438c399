"""What a worker does with a task's inputs: calls the hook, rejects, and picks the split."""
