"""The command line. Commands import what they need when they run, so that --help is quick."""

import sys

import typer

from app.cli import adapt, admin, demo, experiments, inspect, labels, serve, train

cli = typer.Typer(
    help="Explainable visual inspection: train on photos of parts, serve verdicts, and review them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    train.train,
    inspect.inspect,
    serve.serve,
    adapt.adapt,
    labels.concepts,
    labels.synthesize,
    experiments.evaluate,
    experiments.scenarios,
    experiments.tune,
    admin.export_reviews,
    admin.backup,
    admin.move,
):
    cli.command()(command)
cli.add_typer(admin.keys, name="keys")

EXTRAS = {
    "training": ("train", "google matplotlib onnx optuna safetensors scipy sklearn tenacity timm torch transformers"),
    "plant": ("plant", "obstore psycopg"),
    "Ray": ("ray", "ray"),
}


def main() -> None:
    try:
        cli()
    except Exception as error:
        from flawlens.errors import FlawlensError

        for title, (extra, packages) in EXTRAS.items():
            if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] in packages.split():
                sys.exit(f"Error: this needs the {title} extra. In the source folder, run: pip install '.[{extra}]'")
        if isinstance(error, OSError):
            sys.exit(f"Error: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}")
        if isinstance(error, FlawlensError):
            sys.exit(f"Error: {error}")
        raise
