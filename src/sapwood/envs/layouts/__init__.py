"""What the publishers of task files mean by their columns. docs/own-task.md lists the layouts.

A layout takes a `TaskTable` and gives the columns that an environment reads. `questions` is that of
questions and answers, `functions` that of coding tasks, and `queries` that of SQL. The other modules each
find one part of a question. Where a column may mean two things, the file is refused, with the keys of
`env.columns` that decide it.
"""
