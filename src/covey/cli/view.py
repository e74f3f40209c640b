"""`covey view`."""

from pathlib import Path
from typing import Annotated

import typer

from covey.cli.app import app
from covey.errors import UserError
from covey.report.console import console, printable


@app.command()
def view(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, finished or not.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The page. Unset: view.html in the first run's folder.")
    ] = None,
    max_rollouts: Annotated[
        int | None, typer.Option(min=1, help="Rollouts on the page. Unset: 20,000, or as many as fit in 20 MB.")
    ] = None,
) -> None:
    """Write one HTML file with the runs' curves and rollouts, and print its path."""
    from covey.report.viewer.page import gather, render

    page = output or runs[0] / "view.html"
    if page.is_dir():
        page /= "view.html"
    if page.exists() and page.suffix.lower() not in {".html", ".htm"}:
        raise UserError(f"--output: {page} exists and is not a page. Give a name that ends in .html.")
    gathered = gather(list({run.resolve(): run for run in runs}.values()), max_rollouts)
    draft = page.with_name(f".{page.name}.partial")
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(render(gathered), encoding="utf-8", newline="\n")
        draft.replace(page)
    except OSError as error:
        raise UserError(f"Could not write {page}: {error.strerror}. Choose another place with --output.") from None
    for run in gathered:
        if (shown := run["shown"]["rollouts"]) < (logged := run["logged"]["rollouts"]):
            note = f"{run['name']}: the page holds a sample, {shown:,} of {logged:,} rollouts. See --max-rollouts."
            console.print(printable(note))
    print(printable(str(page)))
