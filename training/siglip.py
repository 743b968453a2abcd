"""SigLIP, which puts photos and words in one space. Only training uses it; no bundle holds it."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from flawlens.errors import FlawlensError
from training.loop import fast_math

DEFAULT_TEXT_MODEL = "google/siglip-base-patch16-224"
BATCH = 16


class TextModelError(FlawlensError):
    pass


class Siglip:
    def __init__(self, name: str | None = None) -> None:
        import transformers  # it takes seconds to import, and most runs never need it

        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        name = name or DEFAULT_TEXT_MODEL
        try:
            self._processor: Any = transformers.SiglipProcessor.from_pretrained(name)
            self._model: Any = transformers.SiglipModel.from_pretrained(name)
        except Exception as error:  # the hub client, transformers and safetensors each raise their own
            cause = str(error).strip().partition("\n")[0]
            raise TextModelError(
                f"'{name}' cannot be loaded: {cause} Without a network, give --text-model a folder that holds it."
            ) from error
        self.sharpness = float(self._model.logit_scale.detach().exp())

    def texts(self, texts: Sequence[str]) -> Tensor:
        # It was trained on lower-case text that is padded to full length.
        lower = [text.casefold() for text in texts]
        return self._embed(self._model.get_text_features, "text", lower, padding="max_length", truncation=True)

    def photos(self, photos: Sequence[Image.Image]) -> Tensor:
        return self._embed(self._model.get_image_features, "images", [photo.convert("RGB") for photo in photos])

    @torch.no_grad()
    def _embed(self, tower: Any, argument: str, items: Sequence[object], **options: object) -> Tensor:
        embeddings = []
        for start in range(0, len(items), BATCH):
            inputs = self._processor(**{argument: items[start : start + BATCH]}, return_tensors="pt", **options)
            with fast_math(torch.device("cpu")):
                embeddings.append(tower(**inputs).pooler_output.float())
        return functional.normalize(torch.cat(embeddings), dim=1)
