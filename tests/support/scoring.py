"""Scoring fixed actions in an environment itself, without a pool or a recipe."""


def score_actions(env, task, actions):
    env.reset(task, 0)
    for action in actions:
        env.step(action)
    return env.verify(task)
