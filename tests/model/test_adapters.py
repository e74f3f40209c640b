import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from covey.config.model import LoraConfig, ModelConfig
from covey.errors import UserError
from covey.model.adapters import add_lora, merge
from covey.policy.base import Policy
from covey.rollouts import Prompt
from tests import tiny

TOKENS = torch.arange(5, 25)[None]


def load(folder, **settings):
    return Policy.from_config(ModelConfig(name=str(folder), dtype="float32", **settings), tiny.CPU)


def foreign_adapter(model, folder, tokenizer=None, **settings):
    """An adapter that PEFT alone made, and the model that it is on."""
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "init_lora_weights": False, **settings})
    )
    adapted.save_pretrained(folder)
    (tokenizer or tiny.make_tokenizer()).save_pretrained(folder)
    return adapted


def logits(policy):
    policy.network.use_fast_path(False)
    return policy.network.stock(TOKENS).logits


@pytest.fixture
def adapter(tiny_model, tmp_path):
    foreign_adapter(
        AutoModelForCausalLM.from_pretrained(tiny_model), tmp_path / "a", target_modules=["q_proj", "v_proj"]
    )
    return tmp_path / "a"


OWN = {"rank": 4, "alpha": 8, "targets": ["v_proj", "q_proj"]}


@pytest.mark.parametrize("change", [{"rank": 64}, {"alpha": 32}, {"targets": "all-linear"}, {"rank_stabilised": True}])
def test_continuing_an_adapter_under_other_settings_is_refused(adapter, change):
    with pytest.raises(UserError, match=rf"model.lora.{next(iter(change))}: .*model.lora=null"):
        load(adapter, lora=OWN | change)


@pytest.mark.parametrize("lora", [None, OWN, OWN | {"targets": r".*\.[qv]_proj"}])
def test_an_adapter_is_continued_under_settings_that_describe_it(adapter, lora):
    trained = [weight.shape for weight in load(adapter, lora=lora).parameters() if weight.requires_grad]
    assert (len(trained), trained[0]) == (8, (4, 32))


def test_each_listed_target_must_match_a_layer(tiny_model):
    with pytest.raises(UserError, match=r"model.lora.targets: v_porj matches no layer.*v_proj"):
        load(tiny_model, lora={"targets": ["q_proj", "v_porj"]})


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    "how", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [259]}]
)
def test_an_adapter_with_added_tokens_loads_and_is_saved_whole(tiny_model, tmp_path, how):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny_model), tiny.make_tokenizer()
    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    expected = foreign_adapter(model, tmp_path / "a", tokenizer, target_modules=["q_proj"], **how)(TOKENS).logits

    load(tmp_path / "a").save(tmp_path / "b")

    torch.testing.assert_close(logits(load(tmp_path / "b")), expected)


def test_a_token_beyond_the_embeddings_is_named_when_it_is_used(tiny_model):
    policy = load(tiny_model)
    policy.tokenizer.add_tokens(["<new>"])
    with pytest.raises(UserError, match=r"'<new>', token 259.*only 259"):
        policy.sample([Prompt("a", [5, 259])], tiny.settings())


def test_an_adapter_whose_base_has_moved_takes_model_base(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    expected = foreign_adapter(AutoModelForCausalLM.from_pretrained(base), tmp_path / "a")(TOKENS).logits
    shutil.rmtree(base)
    with pytest.raises(UserError, match=r"model\.base: .*not there"):
        load(tmp_path / "a")
    torch.testing.assert_close(logits(load(tmp_path / "a", base=str(tiny_model))), expected)


def test_an_adapter_on_another_model_is_refused(adapter, tmp_path):
    with pytest.raises(UserError, match="does not fit"):
        load(adapter, base=str(tiny.save_model(tmp_path / "wide", hidden_size=48)))


@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.parametrize("pattern", ["*.safetensors", "*config.json", "tokenizer.json"])
@pytest.mark.parametrize("damage", ["cut", "gone"])
def test_a_saved_model_with_a_file_cut_or_gone_is_refused(tiny_model, tmp_path, lora, pattern, damage):
    load(tiny_model, lora=lora).save(tmp_path)
    file = min(tmp_path.glob(pattern))
    file.write_bytes(file.read_bytes()[:-40]) if damage == "cut" else file.unlink()
    with pytest.raises(UserError, match=tmp_path.name):
        load(tmp_path)


def test_every_adapter_in_a_mamba_layer_acts_so_that_merging_changes_nothing():
    model = add_lora(tiny.make_model("first-mamba"), LoraConfig(rank=4)).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.detach().normal_(std=0.3)
    expected = model(input_ids=TOKENS, use_cache=False).logits

    torch.testing.assert_close(merge(model)(input_ids=TOKENS, use_cache=False).logits, expected, atol=1e-4, rtol=1e-4)
