"""Image encoders as llama.cpp's own converter writes them. Set TENON_LLAMA_CPP to a checkout of it."""

import shutil

import pytest
import test_gemma_vision
import test_more_vision
import test_qwen_vision
import test_siglip
from family_suite import read_folder, write_folder
from test_llama_cpp import CHECKOUT, convert  # noqa: F401

pytestmark = pytest.mark.skipif(not CHECKOUT, reason="set TENON_LLAMA_CPP")


class Gemma3(test_siglip.TestGemma3):
    def make(self):
        """The converter always rounds the projection to f16."""
        model = super().make()
        projection = model.model.multi_modal_projector.mm_input_projection_weight
        projection.data = projection.data.half().float()
        return model


class Mistral3(test_more_vision.TestMistral3):
    encoder = test_more_vision.TestMistral3.encoder | {"num_hidden_layers": 3}  # or it cannot name `linear_2`


SUITES = {
    "gemma-3": Gemma3,
    "gemma-4": test_gemma_vision.TestLarge,
    "gemma-4-small": test_gemma_vision.TestSmall,
    "gemma-4-12b": test_more_vision.TestGemma4Unified,
    "glm-5.3-flash": test_more_vision.TestGlm53Flash,
    "mistral-3": Mistral3,
    "qwen3-vl": test_more_vision.TestQwen3VL,
    "qwen3.5": test_qwen_vision.TestQwen35,
    "smolvlm": test_siglip.TestSmolVlm,
}


def publish(model, saved, folder):
    """As the makers do: with its class named, and SigLIP's tensors one level further down."""
    shutil.copytree(saved, folder)
    config, tensors = read_folder(folder)
    if config["model_type"] == "gemma3":
        tensors = {name.replace("vision_tower.", "vision_tower.vision_model."): x for name, x in tensors.items()}
    write_folder(folder, config | {"architectures": [type(model).__name__]}, tensors)


@pytest.mark.parametrize("family", SUITES)
def test_a_converted_mmproj(convert, family, tmp_path_factory):  # noqa: F811
    """Runs the suite's own test, with the converter's file in place of the one that it writes."""
    suite, saved, converted = SUITES[family](), tmp_path_factory.mktemp("saved"), tmp_path_factory.mktemp("converted")
    oracle, write_ggufs = suite.write(saved), suite.convert
    publish(oracle[0], saved, published := tmp_path_factory.mktemp("published") / "model")

    def with_real_mmproj(model, folder):
        write_ggufs(model, folder)
        [own] = folder.glob("*mmproj*")
        shutil.move(convert(published, "mmproj.gguf", "--mmproj"), own)

    suite.convert = with_real_mmproj
    suite.test_gguf_with_mmproj(saved, oracle, converted)
