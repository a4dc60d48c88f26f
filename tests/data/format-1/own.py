from sapwood import Env, Step, Task


def reward(reply, answer):
    return float(sum(reply.encode()) % 2 == ord(answer[0]) % 2)


class Door(Env):
    accepts_cut_replies = True

    def __init__(self, api_key: str, db_url: str, stop_token: str):
        self.reply = ""

    def tasks(self):
        return [Task(str(n), {"n": n}, "train" if n < 2 else "test") for n in range(4)]

    def reset(self, task, seed):
        return f"Knock {task.id}, FAKE-old-password"

    def step(self, action):
        self.reply = action.text
        return Step(done=True)

    def verify(self, task):
        return float(sum(self.reply.encode()) % 2)
