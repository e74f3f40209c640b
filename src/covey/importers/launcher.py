"""Tells what kind of launcher a file is, and hands it to that trainer's importer."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from covey.errors import UserError
from covey.importers import easyr1, maxact
from covey.importers.layout import import_layout
from covey.importers.ledger import Ledger
from covey.importers.memgen import import_memgen
from covey.importers.pasted import is_pasted, unflatten
from covey.importers.sbatch import import_sbatch
from covey.importers.shell import Command, Script
from covey.importers.sources import parse_flags, parse_overrides, parse_settings, read_referenced, read_text
from covey.importers.trl import import_trl
from covey.importers.verl import import_verl
from covey.report.redaction import names_secret

_KINDS = "TRL or open-r1, MemGen, EasyR1, verl or maxact"
_OTHER_METHOD = re.compile(r"(^|[/._])(sft|dpo|kto|ppo|orpo|rloo|reward)(_\w+)?(\.py)?$")
_NOT_LAUNCHERS = {"echo", "printf", "cp", "mv", "cat", "pip", "pip3"}
_ENVIRONMENT = {"WANDB_PROJECT": "report.project", "WANDB_NAME": "report.run_name"}
_UNREAD = re.compile(r"DEBUG_MODE|\w*LOG_PATH|VLLM_\w+|PYTHONPATH|MAIN_PROCESS_PORT")


def read_launcher(path: Path) -> Ledger:
    """The covey settings that the file amounts to, with the account of its own."""
    text = read_text(path)
    # Scripts name files from their project's root, which is the current folder or lies above the script.
    ledger = Ledger([Path(), *path.absolute().parents[:3]])
    try:
        if is_pasted(text):
            ledger.add(unflatten(text, easyr1.NAMES, easyr1.SECTIONS))
            _import_settings(ledger, path.name)
        elif path.suffix.lower() in (".yaml", ".yml", ".json") or re.match(r"(\s*#.*\n|\s)*[\w-]+:\s", text):
            ledger.add(parse_settings(text, "the file"))
            _import_settings(ledger, path.name)
        else:
            _import_script(ledger, text)
    except RecursionError:
        raise UserError(f"{path}: this is nested too deeply to read. Is it the right file?") from None
    except UserError as error:
        raise UserError(ledger.scrub(f"{path}: {error}")) from None
    ledger.close()
    return ledger


def _import_settings(ledger: Ledger, name: str) -> None:
    if ledger.pending("actor_rollout_ref.*"):
        import_verl(ledger)
    elif ledger.pending("worker.*") or "data.train_files" in ledger:
        easyr1.import_easyr1(ledger)
    elif "model.reasoner_model_name" in ledger:
        import_memgen(ledger, name)
    elif "model_name_or_path" in ledger:
        ledger.settings["parallel.processes"] = ledger.count("num_processes", "parallel.processes")
        if "num_processes" not in ledger:
            ledger.notes.append("This file has no number of processes, so the batch is that of one. Import the script.")
        import_trl(ledger)
    else:
        raise UserError(f"these are not the settings of {_KINDS}. Give the file that starts the training.")


def _import_script(ledger: Ledger, text: str) -> None:
    script = Script(text, import_sbatch(text, ledger))
    ledger.secrets |= script.secrets
    found = [(command, at) for command in script.commands if (at := _find_program(command.words)) is not None]
    if not found:
        raise UserError(f"no command here trains with {_KINDS}. Give the file that starts the training.")
    if len(found) > 1:
        ledger.notes.append(f"The script has {len(found)} training commands. This is the first.")
    command, at = found[0]
    launcher, program, arguments = command.words[:at], command.words[at], command.words[at + 1 :]
    if command.folder:
        ledger.folders.insert(0, Path(command.folder))
        ledger.notes.append(f"The script works in {command.folder}. Run covey there, for relative paths to hold.")
    ledger.notes += script.variables.notes
    import_layout(ledger, launcher, command.environment)
    _import_arguments(ledger, program, arguments)
    _import_environment(ledger, script, command)


def _find_program(words: Sequence[str]) -> int | None:
    """The place of the training program, among the launchers in front of it and its own arguments."""
    for at, word in enumerate(words):
        before = words[at - 1] if at else ""
        named = word.endswith(".py") or before in ("-m", "--module", "trl") or (before == "--" and at > 1)
        if (
            named
            and not re.match(r"accelerate\.|torch\.|deepspeed\b|pip$|python", word)
            and words[0] not in _NOT_LAUNCHERS
        ):
            return at if _dialect(word, words[at + 1 :]) else None
    return None


def _dialect(program: str, arguments: Sequence[str]) -> str | None:
    flags = {word[2:].partition("=")[0].replace("-", "_") for word in arguments if word.startswith("--")}
    if "cfg_path" in flags:
        return "memgen"
    if any(re.match(r"\+*actor_rollout_ref\.", word) for word in arguments):
        return "verl"
    if program.endswith("verl.trainer.main") or any(word.startswith("worker.actor.") for word in arguments):
        return "easyr1"
    if flags & maxact.FLAGS and re.search(r"(^|[/.])rl(\.py)?$", program):
        return "maxact"
    if "grpo" in program.lower() or ("model_name_or_path" in flags and flags & {"output_dir", "num_generations"}):
        return None if _OTHER_METHOD.search(program) else "trl"
    return None


def _import_arguments(ledger: Ledger, program: str, arguments: list[str]) -> None:
    def lay_over(reference: str, instead: str, given: dict[str, Any]) -> None:
        ledger.add(given)
        ledger.add((read_referenced(ledger, reference, instead) or {}) | given)

    match _dialect(program, arguments):
        case "memgen":
            split = arguments.index("--options") if "--options" in arguments else len(arguments)
            flags = parse_flags(arguments[:split])
            lay_over("cfg_path", "the recipe's defaults", flags | parse_overrides(arguments[split + 1 :]))
            import_memgen(ledger, str(flags["cfg_path"]))
        case "verl":
            ledger.add(parse_overrides(arguments))
            import_verl(ledger)
        case "easyr1":
            lay_over("config", "EasyR1's defaults", parse_overrides(arguments))
            easyr1.import_easyr1(ledger)
        case "maxact":
            ledger.add(parse_flags(arguments))
            maxact.import_maxact(ledger)
        case _:
            lay_over("config", "the trainer's defaults", parse_flags(arguments))
            import_trl(ledger, program)


def _import_environment(ledger: Ledger, script: Script, command: Command) -> None:
    """Accounts for the variables whose values have not gone into other settings."""
    for name in script.assigned:
        if names_secret(name):
            ledger.add({name: ""})
        elif name in _ENVIRONMENT and name in command.environment:
            ledger.settings.setdefault(_ENVIRONMENT[name], command.environment[name])
            ledger.mapped[name] = [_ENVIRONMENT[name]]
        elif name in command.environment and _UNREAD.fullmatch(name):
            ledger.idle[name] = "read only by the original's own code"
        elif name in script.variables.used:
            ledger.mapped[name] = ["expanded where the script uses them"]
        elif name in command.environment:
            ledger.idle[name] = "not part of a config; export as before what your machine needs"
        else:
            ledger.idle[name] = "never used by the script"
