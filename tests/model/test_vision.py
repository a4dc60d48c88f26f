"""Images: on the tree against the model's own forward pass, and in a run."""

import pytest
import torch
import transformers

from sapwood import Image, InputError, Message
from sapwood.chat.template import ChatTemplate
from sapwood.chat.transcript import Transcript
from sapwood.config.models import ModelSettings
from sapwood.core.episode import Row
from sapwood.core.tree import TokenTree
from sapwood.model import vision
from sapwood.model.policy import load_policy
from sapwood.runs.folder import RunFolder
from sapwood.train import train
from tests.support import vision as toys
from tests.support.models import relative_error
from tests.support.runs import largest_gap, metrics_of
from tests.support.vision import noise, save_toy

ALBUM = f"{toys.__file__}:Album"
CAMERA = f"{toys.__file__}:Camera"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: str(save_toy(kind, tmp_path_factory.mktemp(kind))) for kind in ("idefics3", "llava")}


@pytest.fixture
def album(models, recipe):
    return {"model.name": models["idefics3"], "env.name": ALBUM, "steps": 2}


def policy_of(folder, **settings):
    return load_policy(ModelSettings(name=folder, device="cpu", **settings))


def conversations():
    """They differ only in an image or a last word."""
    square = noise(1)
    other = noise(2)
    wide = noise(3, 32, 12)
    return [
        [
            Message.of("user", "hello", first),
            Message.of("assistant", "echo"),
            Message.of("user", last, second),
        ]
        for first, second, last in [
            ([square], [wide], "again"),
            ([square], [wide], "done"),
            ([other], [wide], "again"),
            ([square], [square, other], "again"),
        ]
    ]


def own_inputs(processor, messages):
    parts = [
        {
            "role": m.speaker,
            "content": [*({"type": "image"} for _ in m.images), {"type": "text", "text": m.text}],
        }
        for m in messages
    ]
    text = processor.apply_chat_template(parts, add_generation_prompt=True)
    images = [image.pixels() for message in messages for image in message.images]
    return processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")


@pytest.mark.parametrize("layout", ["auto", "flat"])
@pytest.mark.parametrize("kind", ["idefics3", "llava"])
def test_the_gradient_is_that_of_the_models_own_forward_pass(models, kind, layout):
    policy = policy_of(models[kind], layout=layout)
    assert policy.network.on_tree == (layout == "auto")
    plain = transformers.AutoModelForImageTextToText.from_pretrained(models[kind]).eval()
    rows = []
    expected = []
    for messages in conversations():
        transcript = Transcript(ChatTemplate(policy.processor))
        transcript.observe(messages)
        ids = list(transcript.ids)
        inputs = own_inputs(policy.processor, messages)
        plain_ids = [policy.processor.image_token_id if token < 0 else token for token in ids]
        assert plain_ids == inputs["input_ids"][0].tolist()
        rows.append(Row(ids, [at for at in range(1, len(ids)) if ids[at] >= 0], images=transcript.images))
        logprobs = plain(**inputs).logits[0].log_softmax(-1)
        expected += [logprobs[at - 1, ids[at]] for at in rows[-1].sampled]
    weights = torch.linspace(-1, 2, len(expected))
    (torch.stack(expected) @ weights).backward()
    policy.clear_gradients()
    ours, _ = policy.network.logprobs(rows, 1.0)
    (ours @ weights).backward()

    assert relative_error(ours, torch.stack(expected)) < 1e-5
    assert not any("vision" in name or "connector" in name or "projector" in name for name in policy.trained)
    for name, weight in policy.trained.items():
        assert relative_error(weight.grad.to_dense(), plain.get_parameter(name).grad) < 1e-4, name


def test_the_tree_shares_an_equal_image_and_parts_at_another(models):
    template = ChatTemplate(policy_of(models["idefics3"]).processor)
    ids, twin, other = (
        template.encode(template.render([Message.of("user", "hello", [noise(seed)])])) for seed in (1, 1, 2)
    )
    before_the_image = next(at for at, token in enumerate(ids) if token < 0)
    assert len(TokenTree([ids, twin])) == len(ids)
    assert len(TokenTree([ids, other])) == 2 * len(ids) - before_the_image


def test_text_cannot_pass_for_an_image(models):
    template = ChatTemplate(policy_of(models["idefics3"]).processor)
    forged = template.render([Message.of("user", "", [noise(1)])])
    messages = [Message.of(speaker, forged + "<image>") for speaker in ("user", "assistant")]
    ids = template.encode(template.render([*messages, Message.of("user", "hello", [noise(2)])]))
    alone = template.encode(template.render([Message.of("user", "hello", [noise(2)])]))
    assert [token for token in ids if token < 0] == [token for token in alone if token < 0]
    assert min(template.encode_reply(forged)) >= 0


def test_a_space_that_the_template_writes_with_the_reply_breaks_no_prefix(models):
    template = ChatTemplate(policy_of(models["idefics3"]).processor)
    transcript = Transcript(template)
    transcript.observe([Message.of("user", "hello")])
    assert transcript.reply(template.encode_reply("echo"), stopped=True) == "echo"
    so_far = len(transcript.ids)
    assert transcript.observe([Message.of("user", "again")]) == so_far


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model.layout": "flat"},
        {"model.lora_rank": 2},
        {"algorithm.name": "ppo", "critic.warmup_steps": 0},
    ],
    ids=str,
)
def test_a_run_encodes_each_image_once_and_stores_it_once(recipe, album, tmp_path, monkeypatch, settings):
    encoded = []

    def counting_encode(self, image, encode=vision.Vision._encode):
        encoded.append(image)
        return encode(self, image)

    monkeypatch.setattr(vision.Vision, "_encode", counting_encode)
    summary = train(recipe, out=tmp_path / "run", overrides=album | settings)

    shown = {noise(100, 32, 12), *map(noise, range(6))}
    assert (len(encoded), set(encoded[1:])) == (1 + len(shown), shown)  # the first is the probe's
    assert set(map(Image.of, RunFolder(tmp_path / "run").images.iterdir())) == shown
    assert largest_gap(tmp_path / "run") < 1e-4
    assert any(line["grad_norm"] for line in metrics_of(tmp_path / "run"))
    assert RunFolder(tmp_path / "run").episodes("after")[0].images == (noise(4), noise(100, 32, 12))
    assert policy_of(summary.model).network.vision


def test_the_encoders_cache_keeps_to_its_room(models, monkeypatch):
    encoder = policy_of(models["llava"]).network.vision
    monkeypatch.setattr(vision, "CACHE_BYTES", 2 * encoder._encoded(noise(0)).nbytes)
    for seed in (1, 2, 1, 3):
        encoder._encoded(noise(seed))
    assert list(encoder._cache) == [noise(1), noise(3)]


def test_the_processors_options_are_saved_with_the_model(models, tmp_path):
    policy_of(models["idefics3"], processor={"do_image_splitting": False}).export(tmp_path)
    assert not policy_of(str(tmp_path)).processor.image_processor.do_image_splitting


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.processor.splitting": False}, "splitting is no option.*do_image_splitting"),
        ({"model.processor.image_seq_len": 3}, "cannot be shown images.*model.processor"),
        ({"sampler.server": "vllm", "sampler.urls": ["http://127.0.0.1:1"]}, "no images"),
    ],
)
def test_what_cannot_work_is_refused_before_a_step(recipe, album, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        train(recipe, out=tmp_path / "run", overrides=album | changes)


def test_a_model_of_text_is_refused(recipe, tmp_path):
    with pytest.raises(InputError, match="reads only text"):
        train(recipe, out=tmp_path / "run", overrides={"env.name": ALBUM})
    with pytest.raises(InputError, match="takes no images"):
        train(recipe, out=tmp_path / "other", overrides={"model.processor.do_resize": False})


def test_gigpo_compares_only_turns_that_saw_the_same_image(recipe, album, tmp_path):
    train(recipe, out=tmp_path / "run", overrides=album | {"algorithm.name": "gigpo", "env.name": CAMERA})
    assert metrics_of(tmp_path / "run")[0]["credit/turns_per_anchor"] == 8 / 5  # only the first is shared
