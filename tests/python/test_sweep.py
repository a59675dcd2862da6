"""A sample of the sweep over transformers' model types. Each is here for something that it does unusually."""

import shutil

import pytest
from packaging.version import Version

transformers = pytest.importorskip("transformers")
pytest.importorskip("bitsandbytes")
pytest.importorskip("compressed_tensors")

from sweep import routes, tiny  # noqa: E402

SAMPLE = {
    "bert": "a tied head under another name",
    "deepseek_v4": "layers in float32, a grouped subclass of Linear and a table of integers",
    "ergo": "transposed experts with no module in the checkpoint",
    "falcon": "a subclass of Linear",
    "gemma3": "an image encoder, and names that change on loading",
    "gpt2": "Conv1D",
    "gpt_oss": "a dialect that holds only experts",
    "gradium_phonon_tts": "rows that are split and reordered on loading",
    "inkling2_text": "experts whose rows are interleaved",
    "llama": "nothing",
    "mamba": "code that reads a weight",
    "mixtral": "experts that are stored one by one",
    "rwkv": "code that edits weights",
    "t5": "an encoder and a decoder",
    "wavlm": "weights that are passed to a function",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", routes.DTYPES)
@pytest.mark.parametrize("model_type", SAMPLE)
def test_every_route_gives_the_dense_models_results(model_type, dtype, tmp_path):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    if shutil.which("nybble") is None:
        pytest.skip("the command is not on the PATH")
    format = routes.formats_for(model_type)[routes.DTYPES.index(dtype)]
    results = routes.take_routes(routes.Case(*tiny.build(model_type), dtype, format, tmp_path))
    if Version(transformers.__version__) < Version("5.27"):  # It raises on much that later releases read.
        del results["plain_transformers"]
    assert {route: result for route, result in results.items() if result not in ("right", "noted")} == {}
