"""Loading, running and checking any environment. The built-in ones are in `tasks` and `adapters`.

From a recipe to an episode:

- `catalog` finds the class that `env.name` names. `options` checks its keys, and `user_files` finds the
  files that it is made of.
- `datasets` loads its tasks and splits them. `files` reads task files, and `layouts` works out what their
  columns mean.
- `pool` opens an instance for each episode, on a thread (`hosts`) or in another process (`workers`).
- `live` makes each call under a deadline and checks the result, which `truncation` keeps small. `errors`
  decides whose fault an exception is.
- `layers` wraps the instance in the recipe's layers.

Without a model, `scripted` plays fixed replies, and `checks` looks for faults in the environment.

What an environment is built from:

- `tools` (`ToolEnv` and `@tool`) and `teams` (`Team`) are the public base classes.
- `qa` is the environment of one question and one reply. It scores with `questions`, or with a user's reward
  functions (`rewards`).
- `simulated_user` and `sqlite` serve environments with a user or a database.
"""
