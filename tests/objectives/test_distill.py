import shutil

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.errors import UserError
from jaxlm.model.sharding import MeshConfig, make_mesh
from jaxlm.objectives import Distill, distill
from jaxlm.run.folder import RunFolder
from jaxlm.train import OptimizerConfig, TrainConfig, Trainer

DISTILL = ["objective.name=distill", "objective.teacher=teacher"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"label_weight": 0.3, "temperature": 2.0}, {"kl": "reverse", "label_weight": 0.25}]
)
def test_the_loss_and_its_gradient_equal_plain_pytorch(options, tiny, transformers, tmp_path, monkeypatch):
    import torch

    monkeypatch.setattr(distill, "LOGITS_AT_ONCE", 3 * 2 * 258)  # three positions a chunk, and a remainder
    student, teacher = tiny(0), tiny(1, width=24, layers=2, vocab_size=264)
    objective, random = Distill(teacher="unused", **options), np.random.default_rng(0)
    documents = [random.integers(258, size=size).tolist() for size in (7, 5, 9)]
    others = [random.integers(258, size=size).tolist() for size in (4, 6)]
    batch = jaxlm.pack(documents, 13, [[place > 1 for place in range(len(ids))] for ids in documents])
    text = jaxlm.pack(others, 13) if objective.on_policy else None
    frozen = distill.Teacher(teacher.params, teacher.config, 258)

    def mean_loss(params):
        total, count, _ = objective.loss(student.config, params, frozen, (batch, text), jax.random.key(0))
        return total / count

    loss, gradient = jax.jit(jax.value_and_grad(mean_loss))(student.params)

    def in_torch(model, name):
        jaxlm.export(model, tmp_path / name)
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)

    def logits(model, documents, first):
        return torch.cat([model(torch.tensor([ids])).logits[0, first - 1 : -1, :258] for ids in documents])

    model, functional, temperature = in_torch(student, "student"), torch.nn.functional, objective.temperature
    ours = (logits(model, documents, 2) / temperature).log_softmax(-1)
    theirs = (logits(in_torch(teacher, "teacher"), documents, 2).detach() / temperature).log_softmax(-1)
    estimate, target = (theirs, ours) if objective.on_policy else (ours, theirs)
    kl = functional.kl_div(estimate, target, log_target=True, reduction="batchmean")
    labelled, first = (others, 1) if objective.on_policy else (documents, 2)
    labels = torch.tensor([id for ids in labelled for id in ids[first:]])
    cross_entropy = functional.cross_entropy(logits(model, labelled, first), labels)
    expected = (1 - objective.label_weight) * temperature**2 * kl + objective.label_weight * cross_entropy
    expected.backward()

    assert loss == pytest.approx(expected.item(), rel=1e-5)
    found = in_torch(student.with_params(gradient), "gradient").parameters()
    for ours, weight in zip(found, model.parameters(), strict=True):
        np.testing.assert_allclose(ours.detach(), weight.grad, atol=2e-5 * weight.grad.abs().max().item())


def test_the_teacher_is_an_argument_of_the_step_and_its_logits_are_never_whole(tiny, monkeypatch):
    monkeypatch.setattr(distill, "LOGITS_AT_ONCE", 4 * 4 * 258)
    teacher, mesh = tiny(1, width=64), make_mesh(MeshConfig())
    config, objective = TrainConfig(batch_size=4), Distill(teacher="unused")
    trainer = Trainer(tiny(0).config, OptimizerConfig(), config, mesh, objective=objective)
    batch = jaxlm.pad([[1] * 49] * 4, 48), None
    program = trainer.lower(batch, distill.Teacher(teacher.params, teacher.config, 258)).as_text()
    (signature,) = (line for line in program.splitlines() if "func.func public @main" in line)
    assert "tensor<258x64xf32>" in signature
    assert "4x4x258x" in program and "48x258x" not in program and "48x4x258x" not in program


@pytest.mark.slow
@pytest.mark.parametrize("kl", ["forward", "reverse"])
def test_a_run_nears_its_teacher_and_resumes_to_the_same_weights(kl, tiny, project):
    jaxlm.export(tiny(1, width=24), "teacher")
    settings = [*DISTILL, f"objective.kl={kl}", "objective.max_new_tokens=8", "train.steps=24"]
    jaxlm.run_config("run.toml", "run", settings)
    found = [line["kl"] for line in RunFolder("run").read_metrics() if "kl" in line]
    assert np.mean(found[-4:]) < 0.85 * np.mean(found[:4])

    whole = jaxlm.load("run")
    for step in RunFolder("run").checkpoints().steps[-1:]:
        shutil.rmtree(f"run/checkpoints/{step}")
    shutil.move("teacher", "kept")
    jaxlm.export(tiny(2, width=24), "teacher")
    with pytest.raises(UserError, match="has changed since the run began"):
        jaxlm.run_config("run.toml", "run", settings)
    shutil.rmtree("teacher")
    shutil.move("kept", "teacher")
    jaxlm.run_config("run.toml", "run", settings)
    jax.tree.map(np.testing.assert_array_equal, jaxlm.load("run").params, whole.params)
    with pytest.raises(UserError, match=r"objective\.temperature"):
        jaxlm.run_config("run.toml", "run", [*settings, "objective.temperature=2"])


def test_mistakes_are_named_before_the_folder_becomes_a_run(tiny, project):
    other = jaxlm.build_tokenizer(
        jaxlm.TokenizerConfig(kind="bpe", vocab_size=260), {"en": lambda: ["aa bb"] * 9}
    )
    jaxlm.export(jaxlm.LanguageModel(**vars(tiny(1, vocab_size=260)) | {"tokenizer": other}), "teacher")
    for settings, message in [
        (DISTILL, "another tokenizer"),
        (DISTILL[:1], r"Bad objective\.teacher"),
        (
            [*DISTILL, "objective.temprature=2"],
            r"Unknown key objective\.temprature\. Did you mean temperature",
        ),
        ([*DISTILL, "train.loss=a:b"], "replaces the next-token loss"),
        (["objective.name=distil"], "There is no objective distil"),
        (["objective.name=dpo"], "chosen and a rejected"),
        (["objective.teacher=teacher"], r"Unknown key objective\.teacher"),
        (["objective.name=os:getcwd"], "is no objective"),
    ]:
        with pytest.raises(UserError, match=message):
            jaxlm.run_config("run.toml", "run", settings)
        assert not RunFolder("run").is_run
