"""Fine-tuning small models, beside torch's own attention."""

import pytest
import torch
import transformers

from jitattn.integrations.transformers import attention, masks
from tests.integrations.models import BATCHES, CLOSE, POSITIONS, batch, decoder, under
from tests.integrations.variant import hooks_for, with_hooks

STEPS = 30
WIDER = {"hidden_size": 256, "head_dim": 64, "initializer_range": 0.02}


def examples(padding):
    """Rows that count upwards, which a model soon learns."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(4 * STEPS):
        start, unused = torch.randint(60, (2,), generator=generator).tolist()
        ids, mask = 3 + (start + torch.arange(160)) % 94, (torch.arange(160) >= unused).long()
        mask = mask if padding == "left" else mask.flip(0)
        is_predicted = (mask * mask.roll(1)).bool()
        yield {"input_ids": ids * mask, "attention_mask": mask, "labels": ids.where(is_predicted, -100)}


def losses(implementation, padding, folder, **arguments):
    model = under(implementation, decoder("llama", **WIDER))
    arguments |= {"max_steps": STEPS, "per_device_train_batch_size": 4, "learning_rate": 1e-3, "logging_steps": 1}
    arguments |= {"bf16": True, "save_strategy": "no", "report_to": [], "use_cpu": not torch.cuda.is_available()}
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments(folder, **arguments), train_dataset=list(examples(padding))
    )
    trainer.train()
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


@pytest.mark.gpu
@pytest.mark.parametrize(("padding", "checkpoints"), [("right", False), ("left", True)])
def test_the_trainer_has_the_loss_curve_of_sdpa(padding, checkpoints, tmp_path, falls_back):
    pytest.importorskip("accelerate")
    with falls_back(None):
        ours = losses("jitattn", padding, tmp_path, gradient_checkpointing=checkpoints)
    theirs = losses("sdpa", padding, tmp_path, gradient_checkpointing=checkpoints)
    assert theirs[-1] < theirs[0] / 2
    torch.testing.assert_close(ours, theirs, rtol=0.01, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "rows", "compiles"),
    [
        ("gemma2", BATCHES["both"], False),
        ("gpt_oss", BATCHES["left"], False),
        ("llama", ("xxx..xxxxxx", "x.xxxxxxx.."), False),
        ("llama", ("xxx..xxxxxx", "x.xxxxxxx.."), True),
        ("llama", BATCHES["left"], True),
    ],
)
def test_kernels_give_a_models_gradients(family, rows, compiles, falls_back):
    """They are no further from float32's than twice what plain attention gives in bfloat16."""
    model, inputs = decoder(family, head_dim=64).cuda().train(), batch(*rows, device="cuda")
    weights = [weight for name, weight in model.named_parameters() if "attn" in name]
    is_token = inputs["attention_mask"].bool()

    def gradient(function, narrows):
        with torch.autocast("cuda", torch.bfloat16, enabled=narrows):
            loss = function(**inputs, use_cache=False).logits[is_token].float().logsumexp(-1).mean()
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, weights)])

    torch.compiler.reset()
    with falls_back(None):
        ours = gradient(torch.compile(model, fullgraph=True, backend="aot_eager") if compiles else model, True)
    exact, plain = (gradient(under("eager", model), narrows) for narrows in (False, True))
    assert (ours - exact).norm() <= 2 * (plain - exact).norm()


def step_of(function, model, inputs):
    logits = function(**inputs, use_cache=False).logits
    logits = logits[inputs["attention_mask"].bool()] if "attention_mask" in inputs else logits
    return logits, torch.autograd.grad(logits.logsumexp(-1).mean(), model.get_input_embeddings().weight)[0]


@pytest.mark.parametrize(("family", "has_hooks"), [("mistral", False), ("llama", False), ("llama", True)])
@pytest.mark.sampled(every=3)
def test_one_graph_trains_on_any_packing(family, has_hooks):
    model, ids, graphs = decoder(family, num_hidden_layers=1).train(), batch("x" * 14, "x" * 14)["input_ids"], []
    model = with_hooks(hooks_for(2, 14), model) if has_hooks else model
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    for positions in (torch.arange(14)[None], POSITIONS, torch.zeros_like(POSITIONS)):
        inputs = {"input_ids": ids, "position_ids": positions}
        torch.testing.assert_close(step_of(compiled, model, inputs), step_of(model, model, inputs), **CLOSE)
    assert len(graphs) == 1


@pytest.mark.gpu
def test_inductor_trains_on_any_packing(falls_back):
    model, ids = (
        decoder("llama", head_dim=64, num_hidden_layers=1).cuda().bfloat16().train(),
        batch("x" * 14)["input_ids"],
    )
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True)
    for positions in (torch.arange(14)[None], POSITIONS):
        inputs = {"input_ids": ids.cuda(), "position_ids": positions.cuda()}
        with falls_back(None):
            for got, want in zip(step_of(compiled, model, inputs), step_of(model, model, inputs), strict=True):
                assert (got - want).norm() < 0.05 * want.norm()


@pytest.mark.exhaustive
def test_a_whole_graph_looks_its_padding_up():
    model = decoder("mistral", num_hidden_layers=1).train()
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for rows in (BATCHES["left"], BATCHES["both"], ("xx..xxxxxx.",), ("x" * 11,)):
        inputs = batch(*rows)
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
        torch.testing.assert_close(step_of(compiled, model, inputs), step_of(model, model, inputs), **CLOSE)
    with pytest.raises(RuntimeError, match="Pass cu_seq_lens_q"):
        step_of(compiled, model, inputs | {"position_ids": POSITIONS[:, :11]})


@pytest.mark.parametrize(
    ("queries", "filled", "trains", "is_deterministic", "num_splits"),
    [
        (40, 40, False, False, 1),
        (1, 40, False, False, 0),
        (20, 40, False, False, 0),
        (20, 20, False, False, 1),  # into a static cache
        (1, 20, False, False, 0),
        (20, 40, True, False, 1),
        (1, 40, False, True, 1),
    ],
)
def test_only_a_later_step_of_inference_may_split_its_keys(
    pretend, queries, filled, trains, is_deterministic, num_splits
):
    prepared, x = pretend(), torch.zeros(1, 1, 40, 64, dtype=torch.bfloat16, requires_grad=trains)
    mask = masks.make_mask(batch_size=1, q_length=queries, q_offset=filled - queries, kv_length=40)
    torch.use_deterministic_algorithms(is_deterministic)
    try:
        attention.attend(None, x[:, :, :queries], x, x, mask)
    finally:
        torch.use_deterministic_algorithms(False)
    assert [problem.num_splits for _, problem in prepared] == [num_splits]
