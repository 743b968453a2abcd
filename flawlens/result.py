"""The result, as the Python API, the command line and REST all give it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Verdict = Literal["pass", "review", "reject"]


class ModelReference(BaseModel):
    name: str = Field(examples=["screw"])
    version: str = Field(examples=["3f9c1b7a52e0d648"])


class ConceptResult(BaseModel):
    name: str = Field(examples=["scratch"])
    probability: float = Field(description="The model's own, whatever the answer.", examples=[0.47])
    entropy: float = Field(description="Of the probability, in nats.", examples=[0.69])
    override: bool | None = Field(description="A person's answer, if there is one.", examples=[None])


class ProductResult(BaseModel):
    name: str = Field(examples=["screw"])
    probability: float = Field(examples=[0.99])


class Region(BaseModel):
    box: tuple[int, int, int, int] = Field(
        description="Left, top, right and bottom, in the source image's pixels.",
        examples=[[412, 300, 470, 352]],
    )
    peak: float = Field(description="On the scale of `visual_score`.", examples=[0.71])


class Result(BaseModel):
    model_config = ConfigDict(frozen=True)

    id: str = Field(examples=["0b6c3e0f5d8a4c21a7f4e9d2b1c08a55"])
    model: ModelReference
    verdict: Verdict = Field(description="A line releases only `pass`.", examples=["review"])
    reason: str | None = Field(description="Why the frame check holds this photo.", examples=[None])
    score: float = Field(description="Between 0 and 1; higher is worse.", examples=[0.58])
    visual_score: float = Field(description="The visual branch alone; above 0.5 is unusual.", examples=[0.71])
    concepts: list[ConceptResult] = Field(description="Most uncertain first.")
    regions: list[Region] = Field(description="Strongest first; empty for a `pass`.")
    products: list[ProductResult] = Field([], description="Likeliest first; empty for a model of one product.")
