"""What a worker does with a task's inputs: calls the hook, rejects, and picks the split.

`task.run_task` is the entry. A `InputFeed` (`files` or `rows`) loads the inputs and gives them to a
`Conversion`, which calls the hook. Its `Output` encodes the results and writes them into parts.
"""
