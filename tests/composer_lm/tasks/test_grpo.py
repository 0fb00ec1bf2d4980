import statistics
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from composer_lm.models.generation.batched import Generator
from composer_lm.models.loading.trained import load_model
from composer_lm.tasks.rewards import exact_match, number_match
from composer_lm.workflows.export import export
from composer_lm.workflows.score import score
from data_tools.common.errors import InputError
from data_tools.pipeline import convert
from tests import bases, runs
from tests import post_training as tiny
from tests.chats import assistant, save_tokenizer, user, write_rows
from tests.post_training import GRPO, REWARDS, SGD

BRIEFLY = ["max_duration=2ba", "eval_loader=null"]


@pytest.fixture(scope="module")
def problems(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("problems"), tiny.problems, no_packing=True)


@pytest.fixture(scope="module")
def trained(problems, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("grpo")
    runs.train(problems, run_dir, REWARDS, *GRPO, "task.kl_weight=0", "optimizer.lr=0.02", "max_duration=20ba")
    return run_dir


@pytest.fixture
def sampled(monkeypatch):
    """For each call of the generator, its prompts and their completions."""
    calls, complete = [], Generator.complete

    def recording(self, requests, *rest):
        completions = complete(self, requests, *rest)
        calls.append([(asked.prompt, got.tokens) for asked, got in zip(requests, completions, strict=True)])
        return completions

    monkeypatch.setattr(Generator, "complete", recording)
    return calls


@pytest.mark.parametrize("kind", ["llama", "bloom"])  # which writes one sequence at a time
def test_two_steps_equal_the_formula_in_plain_transformers(kind, base, problems, sampled):
    settings = ["device_train_microbatch_size=5", "model.isolate_documents=false", "task.max_new_tokens=12"]
    bases.adapt(base(kind), problems, "run", REWARDS, *GRPO, *SGD, *BRIEFLY, *settings)
    policy, reference = (AutoModelForCausalLM.from_pretrained(base(kind)) for _ in range(2))
    policy.get_input_embeddings().padding_idx = None
    tokenizer, optimizer = AutoTokenizer.from_pretrained(base(kind)), torch.optim.SGD(policy.parameters(), 0.1)
    for logged, samples in zip(runs.rows("run"), sampled, strict=True):
        texts = [tokenizer.decode(tokens, skip_special_tokens=True) for _, tokens in samples]
        rewards = torch.tensor([sum(c.isascii() and c.isalpha() for c in text) / 6 for text in texts]).view(8, 3)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
        loss = divergence = 0
        for (prompt, tokens), advantage in zip(samples, advantages, strict=True):
            ids = torch.tensor([prompt + tokens])
            new, start = (
                -F.cross_entropy(model(ids).logits[0, len(prompt) - 1 : -1], torch.tensor(tokens), reduction="none")
                for model in (policy, reference)
            )
            ratio, x = (new - new.detach()).exp(), start.detach() - new
            loss -= torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).sum()
            divergence += (x.exp() - x - 1).sum()
        count = sum(len(tokens) for _, tokens in samples)
        expected = {"loss": loss / count, "kl": divergence / count, "aux_loss": 2 * divergence / count}
        expected |= {"reward": rewards.mean(), "reward.letters": rewards.mean(), "completion_length": count / 24}
        expected["no_signal_share"] = (rewards.std(1) < 1e-6).float().mean()
        for name, value in expected.items():
            assert logged[f"train/{name}"] == pytest.approx(float(value), rel=1e-3, abs=1e-6), name
        optimizer.zero_grad()
        ((loss + 2 * divergence) / count).backward()
        optimizer.step()
    assert logged["train/kl"] > 1e-5
    assert max(float(gap.abs().max()) for gap in tiny.change("run", policy).values()) < 1e-5


def test_it_raises_the_reward_and_shows_completions_as_text(trained):
    rewards = runs.series(trained, "train/reward")
    assert statistics.mean(rewards[-3:]) > 2 * statistics.mean(rewards[:3])
    assert runs.summary(trained)["best"]["metric"] == "val/reward"
    prompt, _, answer, _ = runs.tables(trained, "val/completions")[20][0]
    assert {"prompt": prompt, "response": answer} in tiny.problems(11, seed=1)
    assert "train/completions" in (trained / "report.html").read_text()


def test_eval_and_the_export_agree_with_the_run(trained, problems):
    logged = {name: value for name, value in runs.rows(trained)[-1].items() if name.startswith("val/")}
    assert score(str(trained), problems, which="last") == pytest.approx(logged)
    export(str(trained), "exported")
    ids = torch.arange(20)[None]
    ours = load_model(str(trained)).network.logits(ids)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("exported")(ids).logits, ours)


def test_the_microbatch_does_not_matter(problems):
    for size in (24, 5):
        runs.train(problems, f"by-{size}", REWARDS, *GRPO, *SGD, *BRIEFLY, f"device_train_microbatch_size={size}")
    tiny.assert_close_runs("by-24", "by-5")


@pytest.mark.parametrize("optimizer", ["{name: muon}", "{name: sgd, lr: 0.1}"])
def test_it_resumes_exactly_with_its_starting_weights(problems, optimizer):
    settings = [REWARDS, *GRPO, f"optimizer={optimizer}", "scheduler={name: constant}", "eval_loader=null"]
    runs.train(problems, "whole", *settings, "max_duration=4ba")
    for steps in (2, 4):
        runs.train(problems, "parts", *settings, f"max_duration={steps}ba")
    runs.assert_same_run("whole", "parts")


def test_a_kl_term_cannot_be_added_later(problems):
    runs.train(problems, "run", REWARDS, *GRPO, *BRIEFLY, "task.kl_weight=0")
    with pytest.raises(InputError, match="starting weights"):
        runs.train(problems, "run", REWARDS, *GRPO, *BRIEFLY, "max_duration=3ba")


def test_every_packed_chat_is_a_prompt_up_to_its_last_answer(sampled, caplog):
    chats = [[user("a"), assistant("b"), user(str(n)), assistant("d")] for n in range(6)]
    rows, tokenizer = write_rows(Path("chats.jsonl"), [{"messages": chat} for chat in chats]), save_tokenizer("tok")
    convert([rows], "shards", tokenizer=tokenizer, seq_len=160, val_fraction=0)
    runs.train("shards", "run", "task.name=grpo", "task.max_new_tokens=2", "global_train_batch_size=2", *BRIEFLY)
    template = AutoTokenizer.from_pretrained(tokenizer).apply_chat_template
    assert sorted(prompt for prompt, _ in sampled[0]) == sorted(
        8 * [template(chat[:-1], add_generation_prompt=True, return_dict=False) for chat in chats]
    )
    assert {row[2] for row in runs.tables("run", "train/completions")[1]} == {"d"}
    assert "--no-packing" in caplog.text
    assert "teach nothing" in caplog.text


def test_completions_end_with_the_context(problems, sampled, caplog):
    runs.train(problems, "run", "task={name: grpo, num_generations: 2}", *BRIEFLY)
    assert max(len(prompt) + len(tokens) for prompt, tokens in sampled[0]) == tiny.SEQ_LEN + 1
    assert caplog.text.count("larger --seq-len") == 1
    assert runs.series("run", "train/truncated_share")[0] > 0.5


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        ("[raises]", r"own_rewards.py:\d+: ZeroDivisionError(?s:.*)prompt: '\d+\+\d= '"),
        ("[infinite]", r"gave inf(?s:.*)prompt: '\d+\+\d= '"),
        ("[nothing]", "gave None"),
        ("[exact]", "Did you mean 'exact_match'"),
        ("[letters, letters]", "twice"),
        ("[]", "rewards"),
    ],
)
def test_a_bad_reward_stops_the_run(problems, rewards, message):
    with pytest.raises(InputError, match=message):
        runs.train(problems, "run", REWARDS, f"task={{name: grpo, rewards: {rewards}}}", *BRIEFLY)


def test_cut_answers_are_refused(tmp_path):
    shards = tiny.write(tmp_path, tiny.problems, seq_len=9, too_long="truncate")
    with pytest.raises(InputError, match="not whole"):
        runs.train(shards, "run", "task.name=grpo")


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("2 + 3 makes 5.", "5", 1),
        ("It is $1,250.00", "He pays 1000 + 250.\n#### 1250", 1),
        ("5, or 6", "5", 0),
        ("1,2", "2", 1),
        ("-7", "7", 0),
        ("so x = −7", "-7", 1),
        ("-$7", "-7", 1),
        ("3-7", "7", 1),
        ("1/2", ".5", 1),
        ("1/0", "1", 0),
        ("Wait...4", "4", 1),
        ("none", "0", 0),
        ("9" * 5000, "9", 0),
        ("__import__('os').getpid() + 1", "2", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_number_match_compares_the_last_numbers(completion, answer, reward):
    assert number_match("", completion, answer) == reward


def test_exact_match_forgives_only_outer_white_space():
    assert [exact_match("", text, "Oslo") for text in (" Oslo\n", "oslo", "Oslo.")] == [1, 0, 0]


def test_number_match_refuses_an_answer_without_a_number():
    with pytest.raises(InputError, match="no number"):
        number_match("", "1", "yes")
