import json
import textwrap


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def sums(count=40):
    return [{"question": f"What is {n} plus {n * n}?", "answer": str(n + n * n)} for n in range(2, count + 2)]


def write_code(path, code):
    path.write_text("from sapwood import *\n" + textwrap.dedent(code))
    return str(path)
