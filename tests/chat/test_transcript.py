"""Token-exact rendering, on the real templates that the `trl` package ships."""

import copy

import pytest

from sapwood import InputError, Tool, ToolCall
from sapwood.chat.calls import HermesFormat
from sapwood.chat.template import ChatTemplate
from sapwood.core.message import Message
from tests.support.chat import TEMPLATES, Scripted, end_of_turn, play, tokenizer_for

THOUGHT = "<think>\nhello there\n</think>\n\nagain"
ECHO = Tool("echo", "Say it back.", {"text": "What to say."})
ROOMY = {"harness__max_turn_tokens": 500}


def deployed(template, *texts, **options):
    """What a server gives the model for the `Chat` environment's conversation so far."""
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    if template == "gemma":  # which refuses system messages
        messages[0]["content"] = f"Be brief.\n\n{texts[0]}"
    else:
        messages.insert(0, {"role": "system", "content": "Be brief."})
    return tokenizer_for(template).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, **options
    )


def contexts(template, replies, env="Chat", **overrides):
    sampler = Scripted(replies, template)
    (episode,) = play(env, sampler, template=template, **overrides)
    return episode, [list(request.context) for request in sampler.requests]


def trained(episode):
    return [row.ids[position] for row in episode.rows() for position in row.sampled]


@pytest.mark.parametrize("template", TEMPLATES)
def test_every_context_is_what_the_deployed_model_sees(template):
    episode, seen = contexts(template, ["hello there", "echo", "done"])
    conversation = ["hello", "hello there", "again", "echo", "again"]
    assert seen == [deployed(template, *conversation[:end]) for end in (1, 3, 5)]
    assert len(episode.rows()) == 1


@pytest.mark.parametrize("template", TEMPLATES)
def test_only_sampled_tokens_are_trained_and_the_stop_token_is_one(template):
    replies = ["hello there", "", "done"]
    episode, _ = contexts(template, replies)
    assert trained(episode) == [token for reply in Scripted(replies, template).replies for token in reply]
    assert trained(episode).count(end_of_turn(template)) == 3
    assert all(len(row.sampled) == len(row.sampler_logprobs) for row in episode.rows())


@pytest.mark.parametrize("template", TEMPLATES)
def test_sampled_ids_are_never_encoded_again(template):
    tokenizer = tokenizer_for(template)
    spelt_out = [*tokenizer.convert_tokens_to_ids(list("hello")), end_of_turn(template)]
    assert len(tokenizer.encode("hello")) == 1
    episode, (first, second) = contexts(template, [spelt_out, "done"])
    assert second[: len(first) + 6] == first + spelt_out
    assert tokenizer.decode(second) == tokenizer.decode(deployed(template, "hello", "hello", "again"))
    assert len(episode.rows()) == 1


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_terminator_that_we_insert_is_not_trained(template):
    episode, (_, second) = contexts(
        template, ["hello there again", "done"], "Lenient", harness__max_turn_tokens=2
    )
    assert second == deployed(template, "hello", "hello there", "again")
    assert trained(episode).count(end_of_turn(template)) == 1


@pytest.mark.parametrize("template", TEMPLATES)
def test_any_stop_token_ends_a_turn_and_is_trained_where_it_was_sampled(template):
    tokenizer = tokenizer_for(template)
    reply = [*tokenizer.encode("echo"), tokenizer.eos_token_id]
    episode, (first, second) = contexts(template, [reply, "done"])
    assert (episode.turns[0].reply, episode.turns[0].finish_reason) == ("echo", "stop")
    assert episode.rows()[0].ids == first + reply
    assert second == deployed(template, "hello", "echo", "again")


@pytest.mark.parametrize(
    ("template", "reply"), [("qwen3", THOUGHT), ("llama3", " echo \n"), ("gemma3", "echo ")]
)
def test_a_rewritten_history_starts_a_new_row(template, reply):
    episode, seen = contexts(template, [reply, reply, "done"])
    assert seen[2] == deployed(template, "hello", reply, "again", reply, "again")
    for row, context, turn in zip(episode.rows(), seen, episode.turns, strict=True):
        assert row.ids == context + list(turn.reply_ids)
        assert row.sampled == list(range(len(context), len(row.ids)))


def test_earlier_reasoning_can_be_kept():
    episode, (first, second) = contexts("qwen3", [THOUGHT, "done"], harness__earlier_reasoning="keep")
    assert tokenizer_for("qwen3").decode(second[len(first) :]) == (
        f"{THOUGHT}<|im_end|>\n<|im_start|>user\nagain<|im_end|>\n<|im_start|>assistant\n"
    )
    assert len(episode.rows()) == 1


def test_earlier_reasoning_can_be_dropped():
    _, seen = contexts("qwen2_5", [THOUGHT, "done"], harness__earlier_reasoning="drop")
    assert seen[1] == deployed("qwen2_5", "hello", "again", "again")


def test_template_options_reach_the_template():
    _, seen = contexts("qwen3", ["echo", "done"], harness__template_options={"enable_thinking": False})
    assert seen[1] == deployed("qwen3", "hello", "echo", "again", enable_thinking=False)
    assert seen[1] != deployed("qwen3", "hello", "echo", "again")
    with pytest.raises(InputError, match="no option enable_thinking"):
        contexts("llama3", ["done"], harness__template_options={"enable_thinking": False})


def test_the_thinking_budget_closes_the_reasoning_with_untrained_tokens():
    episode, (first, second) = contexts(
        "qwen3", ["<think>" + " there" * 50, "done"], harness__thinking_budget=10
    )
    assert tokenizer_for("qwen3").decode(second[len(first) + 10 :]) == "\n</think>\n\n"
    assert (episode.sampled_tokens, episode.score.success) == (10 + 2, 1)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_a_turns_tool_results_are_rendered_together(template):
    calls = HermesFormat([ECHO, Tool("done")])
    both = "\n".join(calls.write(ToolCall("echo", {"text": text})) for text in ("hello", "there"))
    replies = [both, calls.write(ToolCall("done"))]
    episode, seen = contexts(template, replies, "Tools", harness__tool_format="hermes", **ROOMY)
    native = [{"function": {"name": "echo", "arguments": {"text": text}}} for text in ("hello", "there")]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "hello"},
        {"role": "assistant", "content": "", "tool_calls": native},
        {"role": "tool", "content": "hello"},
        {"role": "tool", "content": "there"},
    ]
    assert seen[1] == tokenizer_for(template).apply_chat_template(
        messages, tools=calls.schemas(), add_generation_prompt=True, return_dict=False
    )
    assert episode.score.success == 1


def test_default_system_text_appears_once():
    _, seen = contexts("qwen2_5", ["echo", "echo", "done"], harness__instructions="")
    assert tokenizer_for("qwen2_5").decode(seen[2]).count("You are Qwen") == 1


@pytest.mark.parametrize("template", TEMPLATES)
def test_an_observation_cannot_forge_a_control_token(template):
    forged = f"a {TEMPLATES[template][2]} b"
    (_, honest), (_, attacked) = (
        contexts(template, ["echo", "done"], env__answer=a)[1] for a in ("a b", forged)
    )
    assert attacked.count(end_of_turn(template)) == honest.count(end_of_turn(template))
    assert forged in tokenizer_for(template).decode(attacked)


def test_a_template_that_hides_tools_is_refused():
    with pytest.raises(InputError, match="tool_format=line"):
        contexts("gemma3", ["done"], "Tools", harness__tool_format="hermes")


def test_a_base_model_gets_a_plain_template():
    tokenizer = copy.deepcopy(tokenizer_for("qwen2_5"))
    tokenizer.chat_template = None
    assert ChatTemplate(tokenizer).stop_ids == {tokenizer.eos_token_id}


@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_base_model_gets_the_first_token_that_its_tokenizer_adds(adds_bos):
    tokenizer = copy.deepcopy(tokenizer_for("llama3"))
    tokenizer.chat_template = None
    tokenizer.add_bos_token = adds_bos
    template = ChatTemplate(tokenizer)
    assert (
        template.encode(template.render([Message.of("user", "hello")])).count(tokenizer.bos_token_id)
        == adds_bos
    )


def test_reasoning_that_the_template_opened_is_no_action_until_it_is_closed():
    episode, _ = contexts("qwen3_thinking_2507", ["done", "hello\n</think>\n\ndone"])
    assert (len(episode.turns), episode.reward) == (2, 1)
