"""What the publishers of task files mean by their columns. docs/task-files.md lists the layouts."""
