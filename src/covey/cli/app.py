"""The Typer application, to which each module of this package adds its commands."""

from typing import Annotated

import typer

app = typer.Typer(
    help="Post-train language and vision-language models with GRPO and its relatives.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.steps=100.")]
ConfigSource = Annotated[
    str, typer.Argument(metavar="RECIPE|FILE.yaml", help="A recipe, recipe/preset or config file.")
]
ModelSource = Annotated[str, typer.Argument(metavar="RUN|MODEL", help="A run folder, a checkpoint or a model.")]
