"""What the publishers of task files mean by their columns. docs/own-task.md lists the layouts."""
