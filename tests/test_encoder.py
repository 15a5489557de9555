import shutil

import pytest
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModel

from normalworld.errors import WeightsError
from normalworld.images import Framing, decode
from normalworld.model.encoder import Encoder
from normalworld.model.engine import Engine
from normalworld.model.kernels import attend
from normalworld.model.weights import load_weights
from normalworld.producers.simulated import PackingLine
from normalworld.settings import Settings
lazy from normalworld.model.byte_tiles import VNNI

SMALL = "facebook/dinov2-small"


def test_tokens_are_those_of_transformers_at_any_layer_and_shape():
    reference = AutoModel.from_pretrained(SMALL)
    pixels = torch.randint(
        256, (2, 70, 126, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    normalised = (pixels / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    with torch.no_grad():
        hidden = reference(normalised.permute(0, 3, 1, 2), output_hidden_states=True)
        last = hidden.last_hidden_state
        expected = (reference.layernorm(hidden.hidden_states[4]) + last)[:, 1:] / 2, last[:, 0]
    encoder = Encoder(load_weights(SMALL, 12, None))
    for ours, theirs in zip(encoder(pixels, encoder.positions(5, 9), (4, 12)), expected, strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.skipif(not Engine(Settings(device="cpu")).in_bytes, reason="the CPU has no AVX2")
@pytest.mark.parametrize("dtype", dict.fromkeys([torch.float32, Engine(Settings(device="cpu")).dtype]))
def test_products_in_bytes_give_nearly_the_same_tokens_on_drawn_plain_and_noisy_pictures(dtype):
    drawn = decode(PackingLine().picture(0), Framing(width=168, height=126, aspects=(1.3, 1.4)))
    noise = torch.randint(256, drawn.shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    pixels, weights = torch.stack([torch.tensor(drawn), noise, noise * 0 + 255]), load_weights(SMALL, 8, None)
    exact, rounded = (
        encoder(pixels, encoder.positions(9, 12), (4, 6, 8))[0].float()
        for encoder in (Encoder(weights), Encoder(weights, dtype=dtype, in_bytes=True))
    )
    assert not torch.equal(exact, rounded)
    assert torch.cosine_similarity(exact, rounded, dim=2).mean(1).min() > (0.995 if VNNI else 0.998)


@pytest.mark.parametrize("sharpness", [0.1, 1, 30])
def test_attention_in_floats_is_exact_however_sharp(sharpness):
    qkv = torch.randn(2, 50, 3, 2, 64, generator=torch.Generator().manual_seed(0))
    qkv[:, :, 0] *= sharpness
    exact = torch.nn.functional.scaled_dot_product_attention(*qkv.double().permute(2, 0, 3, 1, 4), scale=1.0)
    found = attend(qkv.flatten(2), 2)
    torch.testing.assert_close(found, exact.transpose(1, 2).flatten(2).float(), atol=0.01, rtol=0)


def test_layers_past_the_last_one_used_are_not_even_loaded():
    assert len(Encoder(load_weights(SMALL, 3, None)).blocks) == 3


def test_a_trimmed_float16_folder_serves_with_the_same_hash_and_a_changed_one_does_not(tmp_path):
    full = load_weights(SMALL, 2, None)
    folder = tmp_path / "dinov2-small"
    folder.mkdir()
    shutil.copyfile(hf_hub_download(SMALL, "config.json"), folder / "config.json")
    halves = {name: tensor.half() for name, tensor in full.tensors.items()}
    safetensors.torch.save_file(halves, folder / "model.safetensors")
    assert load_weights(SMALL, 2, tmp_path).digest() == full.digest()
    with pytest.raises(WeightsError, match="no DINOv2 of 3 layers"):
        Encoder(load_weights(SMALL, 3, tmp_path))

    halves["layernorm.bias"][0] += 1
    safetensors.torch.save_file(halves, folder / "model.safetensors")
    assert load_weights(SMALL, 2, tmp_path).digest() != full.digest()


def test_a_folder_without_the_weights_says_what_belongs_there(tmp_path):
    with pytest.raises(WeightsError, match=r"dinov2-small.*config\.json and model\.safetensors"):
        load_weights(SMALL, 2, tmp_path)
