import copy
import json
import random
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import assert_generate_alike, prompt, tiny

from xpufuse import llm

WRITTEN = Path(__file__).parent / "checkpoints"
TOOLS = "gptq", "awq", "nf4", "nf4_nested"
DOWN = "model.layers.0.mlp.down_proj"
NF4_STATE = "weight.quant_state.bitsandbytes__nf4"


def edited(tmp_path, tool, change):
    """A copy of what the tool wrote, after `change(tensors, config)`."""
    tensors = load_file(WRITTEN / tool / "model.safetensors")
    config = json.loads((WRITTEN / tool / "config.json").read_text())
    change(tensors, config)
    save_file(
        {name: each.contiguous() for name, each in tensors.items()}, tmp_path / "x.safetensors"
    )
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def assert_same_values(model, other):
    torch.testing.assert_close(
        *(
            {
                name: value.dequantize() if isinstance(value, llm.QuantizedWeight) else value
                for name, value in each.state_dict().items()
            }
            for each in (model, other)
        ),
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("tool", TOOLS)
def test_a_tools_checkpoint_gives_its_values(tool):
    expected = load_file(WRITTEN / f"{tool}.expected")
    tokens, logits = expected.pop("tokens"), expected.pop("logits").float()
    model = llm.load(WRITTEN / tool, torch.float32)
    for name, values in expected.items():
        assert torch.equal(model.get_submodule(name).weight.dequantize(values.dtype), values)
    # The tools computed in fp16.
    assert (model(tokens).logits - logits).norm() < 3e-3 * logits.norm()
    assert (model.get_submodule(DOWN).weight.g_idx is not None) == (tool == "gptq")


@pytest.mark.parametrize("tool", ["gptq", "awq", "nf4"])
def test_we_write_a_tools_weights_as_it_did(tool, tmp_path):
    llm.save(llm.load(WRITTEN / tool), tmp_path, "awq" if tool == "awq" else None)
    ours, theirs = (load_file(each / "model.safetensors") for each in (tmp_path, WRITTEN / tool))
    if tool == "gptq":  # We write asymmetric weights in the second version.
        theirs |= {name: each + 0x11111111 for name, each in theirs.items() if "qzeros" in name}
    theirs.pop("lm_head.weight", None)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "options", "method"),
    [
        ("llama", {"weights": "int4", "symmetric": True, "group_size": 48}, "gptq"),
        ("llama", {"weights": "int8", "group_size": -1}, None),
        ("gpt_neox", {"weights": "int4"}, "awq"),
        ("gpt2", {"weights": "int4"}, None),
        ("gpt2", {"weights": "nf4"}, None),
    ],
)
def test_a_saved_model_comes_back_from_its_shards(kind, options, method, tmp_path):
    model = llm.optimize(tiny(kind), **options, head="int8" if kind == "gpt2" else None)
    model.generation_config.repetition_penalty = 1.5
    llm.save(model, tmp_path, method, max_shard_size="30kB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert not hasattr(model.config, "quantization_config")
    loaded = llm.load(str(tmp_path), head="int8" if kind == "gpt2" else None)
    assert_same_values(loaded, model)
    assert_generate_alike(loaded, model)
    assert loaded.generation_config.repetition_penalty == 1.5


def test_save_pretrained_writes_a_checkpoint(tmp_path):
    model = llm.optimize(tiny(), weights="nf4", head=None)
    twin = copy.deepcopy(model)
    twin.model.norm.weight.data.neg_()
    twin.save_pretrained(tmp_path)
    assert_same_values(llm.load(tmp_path), twin)


def test_autogptqs_habits(tmp_path):
    def change(tensors, config):
        (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
        del config["quantization_config"]
        tensors[f"{DOWN}.bias"] = torch.zeros(64).half()

    assert_same_values(llm.load(edited(tmp_path, "gptq", change)), llm.load(WRITTEN / "gptq"))


def test_awqs_scaled_activations(tmp_path):
    llm.save(llm.optimize(tiny("gpt_neox"), weights="int4", head=None), tmp_path, "awq")
    expected, scales = llm.load(tmp_path), torch.rand(128) + 0.5
    expected.gpt_neox.layers[0].mlp.act.register_forward_hook(lambda _, __, out: out / scales)
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {"gpt_neox.layers.0.mlp.act.scales": scales}, file)
    llm.save(llm.load(tmp_path), tmp_path)
    torch.testing.assert_close(llm.load(tmp_path)(**prompt()).logits, expected(**prompt()).logits)


DAMAGE = {
    "missing": lambda each: None,
    "short": lambda each: each[:-1],
    "of another type": lambda each: each.view(torch.int8 if each.itemsize > 1 else torch.bool),
}
PARTS = {
    "gptq": ["qweight", "qzeros", "scales", "g_idx"],
    "awq": ["qweight", "qzeros", "scales"],
    "nf4_nested": [NF4_STATE, "weight.absmax", "weight.nested_absmax", "weight.quant_map"],
}


@pytest.mark.parametrize(
    ("tool", "part", "damage"),
    [
        *((tool, part, each) for tool in PARTS for part in PARTS[tool] for each in DAMAGE.values()),
        ("nf4", "weight", DAMAGE["short"]),
        ("nf4", "weight.quant_map", torch.neg),
        ("gptq", "g_idx", lambda each: each + 1),
        ("gptq", "g_idx", lambda each: each - 1),
        ("awq", "scales", lambda each: each * torch.nan),
    ],
)
def test_a_damaged_part_is_named(tool, part, damage, tmp_path):
    def change(tensors, _):
        if (damaged := damage(tensors.pop(f"{DOWN}.{part}"))) is not None:
            tensors[f"{DOWN}.{part}"] = damaged

    with pytest.raises(llm.CheckpointError, match=re.escape(f"{DOWN}.{part} ")):
        llm.load(edited(tmp_path, tool, change))


def _settings(**changes):
    return lambda _, config: config["quantization_config"].update(changes)


def _config(**changes):
    return lambda _, config: config.update(changes)


def _tensors(**added):
    return lambda tensors, _: tensors.update(added)


def _nf4_state(**changes):
    def change(tensors, _):
        state = json.loads(bytes(tensors[f"{DOWN}.{NF4_STATE}"].tolist())) | changes
        tensors[f"{DOWN}.{NF4_STATE}"] = torch.tensor([*json.dumps(state).encode()]).byte()

    return change


@pytest.mark.parametrize(
    ("tool", "change", "message"),
    [
        ("gptq", _settings(group_size=64), r"down_proj\.qzeros is \[4, 8\], but .* \[2, 8\]"),
        ("gptq", _settings(bits=8), r"down_proj\.qweight is \[16, 64\]"),
        ("gptq", _settings(bits=3), "bits 3, and we read only 4 and 8"),
        ("gptq", _settings(checkpoint_format="marlin"), "checkpoint_format 'marlin'"),
        ("gptq", _settings(checkpoint_format="marlin", format=None), "'marlin', and we read"),
        ("gptq", _settings(quant_method="hqq"), "quant_method is 'hqq'"),
        ("awq", _settings(quant_method="hqq"), "quant_method is 'hqq', and we read"),
        ("awq", _settings(version="GEMV"), "version 'gemv'"),
        ("nf4", _settings(bnb_4bit_quant_type="fp4"), "bnb_4bit_quant_type 'fp4'"),
        ("awq", lambda _, config: config.pop("quantization_config"), r"down_proj\.weight is miss"),
        ("nf4", lambda _, config: config.pop("quantization_config"), r"down_proj\.weight is \["),
        (
            "awq",
            lambda tensors, _: tensors.pop("model.norm.weight"),
            r"model\.norm\.weight is miss",
        ),
        ("nf4", lambda _, config: config.update(vocab_size=65), r"\.weight is \[64, 64\], but"),
        ("nf4", lambda _, config: config.update(num_hidden_layers=0), "no linear layer of that"),
        # Settings that we do not apply.
        ("gptq", _settings(rotation="hadamard"), "rotation 'hadamard', which we do not apply"),
        ("awq", _settings(rotation="random"), "rotation 'random'"),
        ("gptq", _settings(adapter={"name": "lora", "rank": 8}), "has adapter"),
        ("gptq", _settings(dynamic={"+:.*down": {"rotation": "random"}}), "rotation"),
        ("gptq", _settings(is_marlin_format=True), "is_marlin_format True"),
        ("gptq", _settings(pack_dtype="int16"), "pack_dtype 'int16'"),
        ("gptq", _settings(act_bits=8), "act_bits 8"),
        ("gptq", _settings(data_type="mx_fp"), "data_type 'mx_fp'"),
        ("gptq", _settings(format="gptq_v2"), "'gptq_v2', which contradicts its checkpoint_format"),
        ("gptq", _settings(method="qqq"), "contradicts its method 'qqq'"),
        ("awq", _settings(backend="llm-awq"), "backend 'llm-awq'"),
        ("awq", _settings(dynamic={".*down": {"bits": 8}}), "bits 8"),
        ("nf4", _settings(yet_to_be_invented=2), "yet_to_be_invented 2"),
        ("nf4", _nf4_state(quant_type="fp4"), "quant_type 'fp4'"),
        ("nf4", _nf4_state(shift=1), "shift 1"),
        # Tensors that nothing uses.
        ("gptq", _tensors(**{f"{DOWN}.lora_A": torch.ones(2)}), "no use for .*lora_A"),
        ("awq", _tensors(**{f"{DOWN}.g_idx": torch.ones(128).int()}), "no use for .*g_idx"),
        ("awq", _tensors(**{f"{DOWN}.weight": torch.ones(64, 128)}), "both quantized and plain"),
        ("awq", _tensors(**{"model.layers.0.mlp.act_fn.scales": torch.ones(1)}), "divisor"),
        ("awq", _tensors(**{"model.norm.weight": torch.ones(64).byte()}), "is torch.uint8"),
        # Sizes that no machine could build.
        ("gptq", _config(vocab_size=10**12), r"makes it \[1000000000000, 64\]"),
        ("gptq", _config(intermediate_size=10**12), "the configuration makes it"),
        ("gptq", _config(num_hidden_layers=10**9), "num_hidden_layers 1000000000, but"),
        ("gptq", _config(num_hidden_layers=20), r"model\.layers\.1\.\S+ is missing"),
        ("nf4", _nf4_state(blocksize=10**30), "has blocksize"),
        # Values that make no sense.
        ("gptq", _config(num_key_value_heads=3), "3, which does not divide"),
        ("gptq", _config(rms_norm_eps=-1.0), "rms_norm_eps -1.0"),
        ("gptq", _config(sliding_window="4096"), "sliding_window '4096'"),
        ("awq", _config(rope_theta=0), "rope_theta 0"),
        ("gptq", _config(hidden_act="soft"), "describes no model.*soft"),
        ("gptq", _config(model_type="unheard_of"), "describes no model.*unheard_of"),
        ("gptq", _config(dtype="int8"), "dtype torch.int8"),
        ("gptq", _settings(dynamic={"(": {}}), r"pattern '\('"),
        ("nf4_nested", _nf4_state(nested_offset=float("nan")), "nested_offset nan"),
    ],
)
def test_an_inconsistent_checkpoint_is_refused(tool, change, message, tmp_path):
    with pytest.raises(llm.CheckpointError, match=message):
        llm.load(edited(tmp_path, tool, change))


def test_a_setting_counts_in_the_tools_own_file_too(tmp_path):
    folder = shutil.copytree(WRITTEN / "gptq", tmp_path / "copy")
    (folder / "quantize_config.json").write_text('{"bits": 4, "rotation": "hadamard"}')
    with pytest.raises(llm.CheckpointError, match=r"quantize_config\.json: .* rotation"):
        llm.load(folder)


@pytest.mark.parametrize(
    ("tool", "change"),
    [
        ("gptq", _settings(**transformers.GPTQConfig(4, group_size=32, dataset="c4").to_dict())),
        ("gptq", _settings(rotation=None, is_marlin_format=False, model_file_base_name="model")),
        ("gptq", _settings(autoround_version="0.4", iters=200, data_type="int", act_bits=16)),
        ("awq", _settings(backend="autoawq", do_fuse=False, version="GEMM", format="gemm")),
        ("awq", _tensors(**{"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})),
    ],
)
def test_what_has_no_bearing_on_the_results_is_accepted(tool, change, tmp_path):
    assert_same_values(llm.load(edited(tmp_path, tool, change)), llm.load(WRITTEN / tool))


ODD_VALUES = None, True, -1, 0, 3, 10**12, 10**30, 0.5, float("nan"), "", "x", [1], {"a": 1}


@pytest.mark.parametrize("count", [40, pytest.param(3000, marks=pytest.mark.stress)])
def test_any_value_in_a_configuration_is_refused_or_gives_a_model_that_runs(count, tmp_path):
    rng, refused = random.Random(0), 0

    def change(_, config):
        part = rng.choice([config, config["quantization_config"]])
        part[rng.choice(sorted(part))] = rng.choice(ODD_VALUES)

    for _ in range(count):
        try:
            model = llm.load(edited(tmp_path, rng.choice(TOOLS), change), torch.float32)
        except llm.CheckpointError:
            refused += 1
        else:
            assert model(torch.tensor([[3, 4]]))[0].isfinite().all()
    assert 0 < refused < count


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "model.safetensors.index.json"]
)
def test_a_damaged_json_file_is_named(name, tmp_path):
    llm.save(llm.load(WRITTEN / "gptq"), tmp_path, max_shard_size="15kB")
    for text in ("", "{", "[1]", "\0", '{"weight_map": [1], "max_new_tokens": -1}'):
        (tmp_path / name).write_text(text)
        with pytest.raises(llm.CheckpointError, match=re.escape(name)):
            llm.load(tmp_path)


@pytest.mark.parametrize(
    ("kept", "message"),
    [(0, "ends after 0 bytes"), (100, "before its first tensor"), (-1, r"model\.\S+ is cut off")],
)
def test_a_truncated_file_is_refused(kept, message, tmp_path):
    file = shutil.copytree(WRITTEN / "gptq", tmp_path / "copy") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(llm.CheckpointError, match=message):
        llm.load(file.parent)


def test_a_missing_shard_is_refused(tmp_path):
    llm.save(llm.load(WRITTEN / "gptq"), tmp_path, max_shard_size="15kB")
    max(tmp_path.glob("*.safetensors")).unlink()
    with pytest.raises(llm.CheckpointError, match=r"model\.\S+ should be in model-0.*is missing"):
        llm.load(tmp_path)


def test_what_a_format_cannot_hold_is_refused_before_anything_is_written(tmp_path):
    model = llm.load(WRITTEN / "gptq")
    with pytest.raises(
        llm.CheckpointError, match=r"q_proj\.weight: AWQ has no place for its g_idx"
    ):
        llm.save(model, tmp_path, "awq")
    with pytest.raises(llm.CheckpointError, match=r"int4 model needs one of \['gptq', 'awq'\]"):
        llm.save(model, tmp_path, "bitsandbytes")
    with pytest.raises(llm.CheckpointError, match="no quantized layer"):
        llm.save(tiny(), tmp_path)
    assert not list(tmp_path.iterdir())
