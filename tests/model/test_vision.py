"""Images: on the tree against the model's own forward pass, in a run, and in the environment `grounding`."""

import io
import json
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
import torch
import transformers

from sapwood import Action, Image, InputError, Message, ToolCall, tool
from sapwood.chat.calls import HermesFormat
from sapwood.chat.openai_format import openai_messages
from sapwood.chat.template import ChatTemplate
from sapwood.chat.transcript import Transcript
from sapwood.config.models import ModelSettings
from sapwood.config.settings import EnvSettings
from sapwood.core.env import Tool
from sapwood.core.episode import Row
from sapwood.core.tree import TokenTree
from sapwood.envs.catalog import find_env
from sapwood.envs.datasets.task_set import load_tasks
from sapwood.envs.files import read_tasks
from sapwood.model import vision
from sapwood.model.policy import load_policy
from sapwood.runs.folder import RunFolder
from sapwood.tasks.grounding import Grounding
from sapwood.tasks.grounding.boxes import Box
from sapwood.train import check, train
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
    one, other, wide = noise(1), noise(2), noise(3, 32, 12)
    return [
        [
            Message.of("user", "hello", first),
            Message.of("assistant", "echo"),
            Message.of("user", last, second),
        ]
        for first, second, last in [
            ([one], [wide], "again"),
            ([one], [wide], "done"),
            ([other], [wide], "again"),
            ([one], [one, other], "again"),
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
    rows, expected = [], []
    for messages in conversations():
        (transcript := Transcript(ChatTemplate(policy.processor))).observe(messages)
        ids, inputs = list(transcript.ids), own_inputs(policy.processor, messages)
        assert [policy.processor.image_token_id if n < 0 else n for n in ids] == inputs["input_ids"][
            0
        ].tolist()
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
    one, twin, other = (
        template.encode(template.render([Message.of("user", "hello", [noise(seed)])])) for seed in (1, 1, 2)
    )
    before_the_image = next(at for at, token in enumerate(one) if token < 0)
    assert len(TokenTree([one, twin])) == len(one)
    assert len(TokenTree([one, other])) == 2 * len(one) - before_the_image


def test_text_cannot_pass_for_an_image(models):
    template = ChatTemplate(policy_of(models["idefics3"]).processor)
    forged = template.render([Message.of("user", "", [noise(1)])])
    said = [Message.of(speaker, forged + "<image>") for speaker in ("user", "assistant")]
    ids = template.encode(template.render([*said, Message.of("user", "hello", [noise(2)])]))
    alone = template.encode(template.render([Message.of("user", "hello", [noise(2)])]))
    assert [token for token in ids if token < 0] == [token for token in alone if token < 0]
    assert min(template.encode_reply(forged)) >= 0


def test_a_space_that_the_template_writes_with_the_reply_breaks_no_prefix(models):
    template = ChatTemplate(policy_of(models["idefics3"]).processor)
    (transcript := Transcript(template)).observe([Message.of("user", "hello")])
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
    encoded, encode = [], vision.Vision._encode
    monkeypatch.setattr(vision.Vision, "_encode", lambda self, one: encoded.append(one) or encode(self, one))
    summary = train(recipe, out=tmp_path / "run", overrides=album | settings)

    shown = {noise(100, 32, 12), *map(noise, range(6))}
    assert (len(encoded), set(encoded[1:])) == (1 + len(shown), shown)  # the first is the probe's
    assert set(map(Image.of, RunFolder(tmp_path / "run").images.iterdir())) == shown
    assert largest_gap(tmp_path / "run") < 1e-4
    assert any(line["grad_norm"] for line in metrics_of(tmp_path / "run"))
    assert RunFolder(tmp_path / "run").episodes("after")[0].images == (noise(4), noise(100, 32, 12))
    assert policy_of(summary.model).network.vision


def test_the_encoders_cache_keeps_to_its_room(models, monkeypatch):
    eyes = policy_of(models["llava"]).network.vision
    monkeypatch.setattr(vision, "CACHE_BYTES", 2 * eyes._encoded(noise(0)).nbytes)
    for seed in (1, 2, 1, 3):
        eyes._encoded(noise(seed))
    assert list(eyes._cache) == [noise(1), noise(3)]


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


def test_an_endpoint_gets_a_tools_image_after_all_results():
    calls = HermesFormat([Tool("look")])
    messages = [
        Message.of("user", "hello", [noise(1)]),
        Message.of("assistant", calls.write(ToolCall("look")) * 2),
        Message.of("tool", "one", [noise(2)]),
        Message.of("tool", "two"),
    ]
    sent = openai_messages(messages, calls)
    assert [message["role"] for message in sent] == ["user", "assistant", "tool", "tool", "user"]
    assert [part["type"] for part in sent[0]["content"] + sent[-1]["content"]] == [
        "image_url",
        "text",
        "image_url",
    ]
    assert sent[-1]["content"][0]["image_url"]["url"].startswith("data:image/png;base64,iVBOR")


def saved(picture, kind, **options):
    picture.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def test_pictures_as_people_save_them_read_as_they_are_shown():
    picture = noise(1, 6, 4).pixels()
    (exif := PIL.Image.Exif())[0x0112] = 6  # as a phone on its side writes it
    turned = picture.transpose(PIL.Image.Transpose.ROTATE_90)
    files = [saved(picture, kind) for kind in ("PNG", "BMP", "TIFF")] + [saved(turned, "PNG", exif=exif)]
    assert {Image.of(file) for file in files} == {noise(1, 6, 4)}
    assert Image.of(np.zeros((2, 2, 4), np.uint8)).pixels().getpixel((0, 0)) == (255, 255, 255)
    assert Image.of(np.full((2, 2), 128 * 257, np.uint16)).pixels().getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize(
    "source",
    [b"", b"<svg/>", noise(1).file[:200], "no such file.png", None, np.full((4, 4), 0.9)],
    ids=range(6),
)
def test_what_is_no_picture_is_refused(source):
    with pytest.raises(InputError, match="cannot be read"):
        Image.of(source)


def test_iou():
    assert Box(0, 0, 2, 2).iou(Box(1, 1, 3, 3)) == pytest.approx(1 / 7)
    assert Box(0, 0, 1, 1).iou(Box(2, 2, 3, 3)) == 0


def call(env, name, *box):
    return env.step(Action("", (ToolCall(name, Box(*box)._asdict()),)))


def test_a_crop_of_the_true_box_shows_the_thing_and_an_answer_earns_its_overlap():
    env = Grounding(grid=8)
    task = next(task for task in env.tasks() if task.data["query"] == "the red rectangle")
    env.reset(task, 0)
    left, top, right, bottom = env.reference(task)[0].arguments.values()
    (part,) = call(env, "crop", left, top, right, bottom).images
    assert (part.width, part.height) == (32 * (right - left), 32 * (bottom - top))
    assert (Box(*task.data["box"]).area, (255, 0, 0)) in part.pixels().getcolors()
    for bad in [(3, 3, 3, 5), (5, 5, 3, 3), (0, 0, 9, 8), (-1, 0, 2, 2)]:
        assert call(env, "answer", *bad).status == "invalid"
    assert env.verify(task).success == 0
    assert call(env, "answer", 0, 0, 8, 8).done
    assert env.verify(task).success == (right - left) * (bottom - top) / 64


def test_grounding_reads_a_file_of_ones_own(tmp_path):
    (tmp_path / "a.png").write_bytes(noise(1, 200, 100).file)
    (file := tmp_path / "boxes.csv").write_text('file_name,phrase,bbox\na.png,a cat,"[20, 10, 100.2, 50]"\n')
    env, (task,) = Grounding(), read_tasks(str(file), Grounding.columns, {})
    assert env.reset(task, 0) == [noise(1, 200, 100), "Where is a cat?"]
    assert list(env.reference(task)[0].arguments.values()) == [10, 10, 50, 50]
    with pytest.raises(InputError, match="leaves its picture"):
        env.reset(replace(task, data=task.data | {"box": [0, 0, 300, 50]}), 0)
    for box in ([20, 10, 15, 50], [0.1, 0.1, 0.5, 0.5], "left", [1, 2, 3]):
        file.write_text(f'image,query,box\na.png,a cat,"{box}"\n')
        with pytest.raises(InputError, match=r"line 2 has the box.*in pixels"):
            read_tasks(str(file), Grounding.columns, {})
    (file := tmp_path / "boxes.jsonl").write_text(
        json.dumps({"image": "b.png", "query": "a", "box": [0, 0, 1, 1]})
    )
    with pytest.raises(InputError, match=r"'b\.png', which is no file"):
        read_tasks(str(file), Grounding.columns, {})


def test_a_folder_of_pictures_keeps_its_splits_when_it_moves(tmp_path):
    (folder := tmp_path / "here").mkdir()
    for number in range(40):  # each twice, under two names
        (folder / f"{number}.png").write_bytes(noise(number % 20).file)
    (folder / "t.csv").write_text(
        "image,query,box\n" + "".join(f"{n}.png,no. {n},0 0 8 8\n" for n in range(40))
    )

    def load(place):
        return load_tasks(find_env(EnvSettings(name="grounding", tasks=str(place / "t.csv"))))

    before = load(folder)
    splits, digest = [task.split for task in before.tasks], before.digest
    after = load(folder.rename(tmp_path / "there"))
    assert ([task.split for task in after.tasks], after.digest) == (splits, digest)
    assert splits[:20] == splits[20:] and "test" in splits


def test_a_tool_may_return_images_beside_its_text():
    @tool
    def look(self):
        """Look."""
        return self.shown

    env = type("Looking", (Grounding,), {"look": look})()
    env.shown = [noise(1), "a cat"]
    step = env.step(action := Action("", (ToolCall("look"),)))
    assert (list(step.observation), step.images) == (["a cat"], [noise(1)])
    env.shown = noise(1).pixels()
    with pytest.raises(InputError, match=r"Image\.of"):
        env.step(action)


def test_gigpo_compares_only_turns_that_saw_the_same_image(recipe, album, tmp_path):
    train(recipe, out=tmp_path / "run", overrides=album | {"algorithm.name": "gigpo", "env.name": CAMERA})
    assert metrics_of(tmp_path / "run")[0]["credit/turns_per_anchor"] == 8 / 5  # only the first is shared


def test_check_finds_grounding_sound():
    report = check("vision", overrides={"check.tasks": 30})
    assert (report.reference_success, report.empty_success, list(report.findings)) == (1, 0, [])
    assert 0.1 < report.best_constant_success < 0.3
