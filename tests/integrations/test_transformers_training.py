"""Fine-tuning small models, beside torch's own attention."""

import pytest
import torch
import transformers

from tests.integrations.models import BATCHES, batch, decoder, under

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
        ours = gradient(torch.compile(model, backend="aot_eager") if compiles else model, True)
    exact, plain = (gradient(under("eager", model), narrows) for narrows in (False, True))
    assert (ours - exact).norm() <= 2 * (plain - exact).norm()
