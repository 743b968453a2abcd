"""CONVAD's generator: an image-editing model adds the defect that a prompt describes."""

from collections.abc import Sequence

import httpx2
import numpy as np
from google import genai
from google.genai import errors, types
from PIL import Image
from scipy import ndimage

from flawlens.errors import FlawlensError, ImageError
from flawlens.images import decode, encode_bare
from training.data.samples import ConceptSpec
from training.synthesis.generator import Discarded, Made
from training.synthesis.painters import labels_of

LONGEST_SIDE = 1536
TIMEOUT_MS = 120_000
RETRIES = types.HttpRetryOptions(attempts=5)
COMPARED_SIDE, VISIBLE_CHANGE = 256, 16
LEAST_SHARE, MOST_SHARE = 0.0002, 0.35
PLACES = ("upper left", "upper right", "middle", "lower left", "lower right")
PROMPT = (
    "This is an inspection photo of a flawless {product}. Edit it so that the {product} has one {size} manufacturing "
    "defect: {defect} ({description}). Put it on the {product} itself, towards the {place}, and make it look real. "
    "Change nothing else: keep the pose, the camera angle, the framing, the lighting and the background as they are."
)


class Gemini:
    def __init__(self, concepts: Sequence[ConceptSpec], product: str, model: str, key: str) -> None:
        self.name = model
        self._concepts, self._product = {concept.name: concept for concept in concepts}, product
        options = types.HttpOptions(timeout=TIMEOUT_MS, retry_options=RETRIES, httpx_client=httpx2.Client())
        self._client = genai.Client(vertexai=False, api_key=key, http_options=options)

    @property
    def kinds(self) -> list[str]:
        return list(self._concepts)

    def make(self, photo: Image.Image, kind: str, random: np.random.Generator) -> Made:
        prompt = PROMPT.format(
            product=self._product,
            size=random.choice(["small", "small", "medium-sized"]),
            defect=kind.replace("_", " "),
            description=self._concepts[kind].description,
            place=random.choice(PLACES),
        )
        picture, mask = keep_only_the_edit(photo, self._edit(photo, prompt))
        return Made(picture, mask, labels_of(kind, self._concepts))

    def _edit(self, photo: Image.Image, prompt: str) -> Image.Image:
        sent = encode_bare(photo, LONGEST_SIDE, "PNG")
        parts = [types.Part.from_bytes(data=sent, mime_type="image/png"), types.Part(text=prompt)]
        try:
            reply = self._client.models.generate_content(
                model=self.name,
                contents=types.Content(role="user", parts=parts),
                config=types.GenerateContentConfig(
                    response_modalities=["IMAGE"],
                    automatic_function_calling=types.AutomaticFunctionCallingConfig(disable=True),
                ),
            )
        except errors.APIError as error:
            raise FlawlensError(f"Gemini answered {error.code} for '{self.name}': {error.message}") from error
        except httpx2.TransportError as error:
            raise FlawlensError(f"Gemini cannot be reached: {error}") from error
        except ValueError as error:
            raise FlawlensError("Gemini's reply was not JSON; a proxy may have answered in its place.") from error
        # A thinking model sends its drafts too.
        images = [part.inline_data.data for part in reply.parts or () if part.inline_data and not part.thought]
        if not images or not images[-1]:
            blocked = reply.prompt_feedback and reply.prompt_feedback.block_reason
            cause = blocked or (reply.candidates[0].finish_reason if reply.candidates else None)
            raise Discarded(f"the reply had no image ({cause.value if cause else 'no reason given'})")
        try:
            return decode(images[-1])
        except ImageError as error:
            raise Discarded("the reply's image could not be read") from error


def keep_only_the_edit(photo: Image.Image, edited: Image.Image) -> tuple[Image.Image, Image.Image]:
    """The service redraws every pixel a little. Left in, that would be an easier thing to learn than the defect."""
    before = np.asarray(photo, np.float32)
    after = np.asarray(edited.convert(photo.mode).resize(photo.size, Image.Resampling.LANCZOS), np.float32)
    drift = np.median(after - before, axis=(0, 1))
    levelled = Image.fromarray((after - drift).clip(0, 255).round().astype(np.uint8))
    size = tuple(max(1, round(length * COMPARED_SIDE / max(photo.size))) for length in photo.size)
    small = [np.atleast_3d(np.asarray(one.resize((size[0], size[1])), np.float32)) for one in (photo, levelled)]
    difference = np.abs(ndimage.gaussian_filter(small[1] - small[0], (0.7, 0.7, 0))).max(axis=2)
    changed = ndimage.binary_dilation(difference > VISIBLE_CHANGE)
    if changed.mean() > MOST_SHARE or np.abs(drift).max() > 2 * VISIBLE_CHANGE:
        raise Discarded("the edit changed the whole photo")
    if (difference > VISIBLE_CHANGE).mean() < LEAST_SHARE:
        raise Discarded("the edit changed nothing")
    mask = Image.fromarray(changed).convert("L").resize(photo.size, Image.Resampling.BILINEAR)
    return Image.composite(levelled, photo, mask), Image.fromarray(np.asarray(mask) > 127)
