"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

Data = Annotated[Path, Argument(help="A folder with good/ and a folder for each defect type, or the MVTec layout.")]
BundleFolder = Annotated[Path, Argument(help="A trained bundle's folder.")]
Recipe = Annotated[Literal["default", "paper"] | None, Option(help="'paper' is CONVAD as published.")]
Seed = Annotated[int | None, Option(help="The same seed gives the same bundle. [default: 0]")]
Backbone = Annotated[str | None, Option(help="A timm model on Hugging Face, or a folder that holds one.")]
Large = Annotated[bool, Option("--large", help="Use DINOv2-S as the teacher, which is far slower.")]
Paradigm = Annotated[
    Literal["joint", "sequential", "independent"] | None, Option(help="How concepts and label are trained.")
]
Epochs = Annotated[int | None, Option(help="The most epochs for the paper recipe. [default: 100]")]
Config = Annotated[Path | None, Option(help="A JSON file of training options, such as 'tune' writes.")]

Models = Annotated[Path | None, Option(help="Each bundle folder in here is served under its name. [default: models]")]
ServerData = Annotated[Path | None, Option(help="The server's database and photos. [default: data]")]
Host = Annotated[str | None, Option(help="Use 0.0.0.0 to accept other machines. [default: 127.0.0.1]")]
Port = Annotated[int | None, Option(help="[default: 8000]")]
Provider = Annotated[str | None, Option(help="ONNX Runtime's execution provider. [default: CPUExecutionProvider]")]
TextModel = Annotated[str | None, Option(help="A folder that holds SigLIP, for a machine without a network.")]
Ray = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster, whose machines see the same paths.")
]
