"""Sentence embeddings from a small model that runs on the CPU."""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import RetinueError

_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
# The 8-bit weights: a quarter of the download, a third of the memory and twice the speed of the full ones.
_WEIGHTS = "onnx/model_quantized.onnx"
_MAX_TOKENS = 256

MODEL = f"{_REPOSITORY}/{_WEIGHTS}"
"""Names the model. Put it in the key of anything that stores vectors."""

DIMENSIONS = 384

_loading = threading.Lock()


def embed(texts: Sequence[str]) -> NDArray[np.float32]:
    """Return one unit row for each text, in order. Only a text's first 256 tokens count. Thread-safe.

    The first call ever downloads the model (24 MB), and raises `RetinueError` if it cannot.
    """
    vectors = np.empty((len(texts), DIMENSIONS), np.float32)
    for row, text in enumerate(texts):
        vectors[row] = embed_tokens(text).mean(axis=0)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def embed_tokens(text: str) -> NDArray[np.float32]:
    """Return one row for each token of the text, between the rows of the start and end markers."""
    with _loading:
        model = _load()
    return model(text)


@cache
def _load() -> Callable[[str], NDArray[np.float32]]:
    import onnxruntime  # pyright: ignore[reportMissingTypeStubs]
    from tokenizers import Tokenizer, Truncation

    tokenizer = Tokenizer.from_file(_fetch("tokenizer.json"))
    tokenizer.padding = None
    tokenizer.truncation = Truncation(_MAX_TOKENS)
    encode = tokenizer.compile().encode

    runtime: Any = onnxruntime
    options = runtime.SessionOptions()
    # The runtime's own threads spin while idle; callers that want more cores call from more threads.
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(_fetch(_WEIGHTS), options, providers=["CPUExecutionProvider"])

    def model(text: str) -> NDArray[np.float32]:
        text = text.encode(errors="replace").decode()  # The tokenizer refuses half a surrogate pair.
        # No batches: an 8-bit model scales its numbers by the whole input, so texts would affect each other.
        ids = np.array([encode(text).ids], np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return session.run(None, inputs)[0][0]

    return model


def _fetch(filename: str) -> str:
    """Return the path of one of the model's files, using the network only if the file is not here yet."""
    import huggingface_hub as hub

    if isinstance(path := hub.try_to_load_from_cache(_REPOSITORY, filename), str):
        return path
    try:
        return hub.hf_hub_download(_REPOSITORY, filename)  # pyright: ignore[reportUnknownMemberType]
    except Exception as error:  # The hub's faults share no base class.
        raise RetinueError(
            f"Could not download {filename} of the embedding model {_REPOSITORY} from Hugging Face "
            f"({type(error).__name__}). It is needed only once: check the network and try again, set "
            "HF_ENDPOINT to a mirror, or point HF_HOME at a copy of a cache that holds the model."
        ) from error
