"""Writes what a run gives back: the merged model, any adapters, and beside each how to use it."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from sapwood.chat.calls import HermesFormat
from sapwood.config.settings import Recipe
from sapwood.harness.base import BaseHarness
from sapwood.harness.team import TeamHarness
from sapwood.harness.token_client import TokenClient
from sapwood.model.policy import Policy
from sapwood.runs import atomic
from sapwood.runs.checksums import STATE
from sapwood.runs.folder import RunFolder
from sapwood.runs.model_card import AGENT_FILE, FORMAT, AgentFile, AgentPrompt, model_card
from sapwood.runs.records import Summary
from sapwood.runtime.agent import Agent
from sapwood.runtime.checkpoint_models import starting_name
from sapwood.runtime.roles import ROLES_FOLDER

_BASE = "base"


def describe_agent(agent: Agent) -> AgentFile:
    prompts = [prompt for env in agent.run.envs for prompt in _prompts(env.label, agent.harnesses[env.label])]
    return AgentFile(FORMAT, prompts)


def write_outputs(
    out: RunFolder,
    run: RunFolder,
    recipe: Recipe,
    shared: Policy,
    roles: Mapping[str, Policy],
    step: int,
    summary: Summary | None,
) -> None:
    """Write `out.model`, and under LoRA `out.adapter`. Merging the adapters ends training."""

    def describe(folder: Path, *, is_adapter: bool) -> None:
        card = model_card(recipe, step, summary, run.validation_scores().get(step), is_adapter=is_adapter)
        (folder / "README.md").write_text(card, encoding="utf-8")
        if run.agent_file.exists():  # the first release wrote none
            atomic.copy(run.agent_file, folder / AGENT_FILE)

    policies = {Path(): shared} | {Path(ROLES_FOLDER, name): policy for name, policy in roles.items()}
    adapted = {place: policy for place, policy in policies.items() if policy.settings.has_lora}
    if adapted:
        with atomic.replacing(out.adapter) as draft:
            for place, policy in adapted.items():
                own_model = recipe.roles[place.name].model if place.name else None
                base = starting_name(run, own_model or recipe.model)
                is_in_the_run = Path(base).is_relative_to(run.path)
                is_checkpoint = Path(base, STATE).is_file()
                # Plain `peft` needs a whole model as the base, and an export must not need the run.
                if policy.merged_adapters or is_checkpoint or (is_in_the_run and out.path != run.path):
                    policy.export_base(draft / place / _BASE)
                    base = str(out.adapter / place / _BASE)
                policy.export_adapter(draft / place, base)
                describe(draft / place, is_adapter=True)
    with atomic.replacing(out.model) as draft:
        for place, policy in policies.items():
            policy.export(draft / place, keep_sampling=policy is shared)
        describe(draft, is_adapter=False)


def _prompts(env: str, harness: BaseHarness, role: str | None = None) -> Iterator[AgentPrompt]:
    if isinstance(harness, TeamHarness):
        for name, own in harness.roles.items():
            yield from _prompts(env, own, name)
        return
    prompt = harness.prompt
    settings = harness.settings
    examples = [message for message in harness.first_messages(()) if message.speaker != "system"]
    system_prompt = prompt.system_text()
    if isinstance(harness.client, TokenClient):
        system_prompt = harness.client.template.with_tools_listed(system_prompt)
    yield AgentPrompt(
        env=env,
        role=role,
        system_prompt=system_prompt,
        examples=[{"role": message.speaker, "content": message.text} for message in examples],
        tools=HermesFormat(prompt.tools).schemas(),
        tool_format=prompt.tool_format,
        call_example=prompt.call_format.example if prompt.call_format else None,
        template_arguments={
            **settings.template_options,
            **({"tools": prompt.schemas} if prompt.schemas else {}),
        },
        observation_format=settings.observation_format,
        max_turns=settings.max_turns,
        max_turn_tokens=settings.max_turn_tokens,
    )
