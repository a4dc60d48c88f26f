"""Playing one episode: the prompt, the tool format, the limits, and the calls of the model.

The path from a rollout request to a sampled token is:

    Runner.play_batch         rollout/runner.py   plays many episodes at once, and retries after an outage
    Harness.play_and_verify   harness.py          opens the environment, plays, and then verifies
    Attempt.run               attempt.py          is the agent loop: observe, sample, parse, step
    TokenConversation.reply   token_client.py     turns the new messages into token ids
    ReplyBuilder.sample       reply_builder.py    sends the request to the sampler

`base` and `prompt` word what the model sees, `history` chooses how much of an attempt it sees, and `trace`
collects the turns. `endpoint_client` takes the place of the last two steps for a model behind a URL. `team`
plays several agents, and `parts` has what a recipe can add, such as memory, search and guards.
"""
