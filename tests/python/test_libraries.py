"""Real libraries train, save, resume and generate with a compiled model as they do in eager.

Each runs with `fxx.compile(model)`, and through its own switch under `fxx.install()`.
"""

import os

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxx
from compile_helpers import cached_calls
from fxx.compiler import _compile

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["compile", "install"])
def way(request, monkeypatch):
    """Some graph must have run by the end. Libraries leave settings in the environment."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    made = []
    make = _compile.CompiledFunction.__init__
    monkeypatch.setattr(
        _compile.CompiledFunction, "__init__", lambda it, *args: made.append(it) or make(it, *args)
    )
    if request.param == "install":
        fxx.install()
    yield request.param
    fxx.uninstall()
    assert sum(map(cached_calls, made)) > 0


def prepare(way, model):
    return {"eager": lambda it: it, "compile": fxx.compile, "install": torch.compile}[way](model)


def llama():
    import transformers

    torch.manual_seed(0)
    widths = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, pad_token_id=0, **widths)
    return transformers.LlamaForCausalLM(config).eval()


def reset_accelerate():
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


def test_generate(way):
    model, ids = llama(), torch.tensor([[5, 7, 9]])
    options = {"max_new_tokens": 8, "min_new_tokens": 8}
    assert_close(prepare(way, model).generate(ids, **options), model.generate(ids, **options))


def test_checkpointed_layers_and_their_loss_are_one_graph():
    model, ids = llama().train(), torch.randint(1, 64, (3, 2, 6))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    compiled = fxx.compile(model, fullgraph=True)
    for batch in ids:
        losses = [each(batch, labels=batch, use_cache=False).loss for each in (compiled, model)]
        assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))
    assert cached_calls(compiled) == 2


def test_trainer_with_peft(way, tmp_path):
    import peft
    import transformers

    rows = [{"input_ids": row, "labels": row, "unused": 1} for row in torch.randint(1, 64, (8, 6))]

    def train(way, folder, resume=None):
        reset_accelerate()
        model = peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM"))
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            max_steps=4,
            save_steps=2,
            learning_rate=0.01,
            per_device_train_batch_size=2,
            use_cpu=True,
            torch_compile=way == "install",
        )
        given = fxx.compile(model) if way == "compile" else model
        transformers.Trainer(given, arguments, train_dataset=rows).train(resume)
        return model.state_dict()

    expected = train("eager", "eager")
    assert_close(train(way, "first"), expected)
    assert_close(train(way, "second", str(tmp_path / "first" / "checkpoint-2")), expected)


def test_lightning(way, tmp_path):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer = nn.Linear(2, 1)

        def forward(self, x):
            return self.layer(x).square().mean()

        def training_step(self, batch, index):
            return self(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    def fit(way, epochs, resume=None):
        trainer = lightning.Trainer(
            max_epochs=epochs, accelerator="cpu", logger=False, enable_checkpointing=False
        )
        model = Model()
        trainer.fit(prepare(way, model), loader, ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return model.state_dict()

    loader = torch.utils.data.DataLoader(torch.randn(8, 2), 2)
    expected = fit("eager", 2)
    fit(way, 1)
    assert_close(fit(way, 2, tmp_path / "last.ckpt"), expected)


def test_accelerate_in_bfloat16(way, tmp_path):
    import accelerate

    def train(way, resumes=False):
        reset_accelerate()
        backend = "inductor" if way == "install" else "no"
        accelerator = accelerate.Accelerator(
            mixed_precision="bf16", cpu=True, dynamo_backend=backend
        )
        model = llama().train()
        given = fxx.compile(model) if way == "compile" else model
        given, optimizer = accelerator.prepare(given, torch.optim.Adam(model.parameters()))
        if resumes:
            accelerator.load_state(tmp_path)
        for step, batch in list(enumerate(batches))[2 * resumes :]:
            accelerator.backward(given(batch, labels=batch).loss)
            optimizer.step()
            optimizer.zero_grad()
            if step == 1:
                accelerator.save_state(tmp_path)
        plain = accelerator.unwrap_model(given, keep_fp32_wrapper=False)
        return plain(batches[0]).logits

    batches = torch.randint(1, 64, (4, 2, 6))
    expected = train("eager")
    assert_close(train(way), expected)
    assert_close(train(way, resumes=True), expected)
    reset_accelerate()


def test_a_diffusers_pipeline(way, tmp_path):
    import diffusers

    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DModel(8, block_out_channels=(32,), layers_per_block=1, **blocks)
    pipeline = diffusers.DDPMPipeline(unet.eval(), diffusers.DDPMScheduler())

    def draw(pipeline):
        seed = torch.Generator().manual_seed(0)
        return pipeline(generator=seed, num_inference_steps=5, output_type="np").images

    expected = draw(pipeline)
    if way == "install":
        pipeline.unet.compile()
    else:
        pipeline.unet = fxx.compile(unet)
    assert_close(draw(pipeline), expected, rtol=1e-3, atol=1e-3)
    pipeline.save_pretrained(tmp_path)
    assert_close(draw(diffusers.DDPMPipeline.from_pretrained(tmp_path)), expected)
    pipeline.unet = fxx.lower(unet, (torch.randn(1, 3, 8, 8), torch.tensor(1)))
    assert_close(draw(pipeline), expected, rtol=1e-3, atol=1e-3)


def test_sentence_transformers(way, tmp_path):
    import transformers
    from sentence_transformers import SentenceTransformer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "sat"]
    widths = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **widths)
    transformers.BertModel(config).save_pretrained(tmp_path / "bert")
    vocabulary = {word: i for i, word in enumerate(words)}
    transformers.BertTokenizer(vocabulary).save_pretrained(tmp_path / "bert")
    model, texts = SentenceTransformer(str(tmp_path / "bert"), device="cpu"), ["a cat sat", "a cat"]
    expected = model.encode(texts)
    compiled = prepare(way, model)
    for _ in range(4):
        assert_close(compiled.encode(texts), expected)
    compiled.save(str(tmp_path / "saved"))
    assert_close(SentenceTransformer(str(tmp_path / "saved"), device="cpu").encode(texts), expected)
