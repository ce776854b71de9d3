"""The `vit-jax` command. Each subcommand is a module that parses, calls and prints."""

import argparse
import os
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

import vit_jax
from vit_jax import process
from vit_jax.cli import (
    convert,
    distributed,
    embed,
    evaluate,
    fewshot,
    inspect,
    models,
    pack,
    predict,
    report,
    robustness,
    sweep,
    train,
)
from vit_jax.errors import UserError

_COMMANDS = {
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "embed": embed,
    "fewshot": fewshot,
    "convert": convert,
    "pack": pack,
    "sweep": sweep,
    "report": report,
    "inspect": inspect,
    "robustness": robustness,
    "models": models,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def main(arguments: Sequence[str] | None = None) -> int:
    is_distributed = False
    try:
        options = _parse_arguments(sys.argv[1:] if arguments is None else arguments)
        process.configure_cli_process()
        is_distributed = distributed.join_if_requested(options)
        for file in options.imports:
            from vit_jax.user_modules import import_file

            import_file(file)
        status = _COMMANDS[options.command].run(options)
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UserError, OSError) as error:
        print(f"vit-jax: error: {_format_error(error)}", file=sys.stderr, flush=True)
        if is_distributed:  # A normal exit would deadlock with the other processes.
            os._exit(2)
        return 2
    except KeyboardInterrupt:
        print("vit-jax: interrupted", file=sys.stderr)
        return 130
    except Exception:
        if not is_distributed:
            raise
        traceback.print_exc()
        os._exit(1)


def _parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="vit-jax", description="Train, fine-tune and run Vision Transformers.")
    parser.add_argument("--version", action="version", version=vit_jax.__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_argument(
            "--import",
            dest="imports",
            metavar="FILE",
            action="append",
            default=[],
            help="first run this Python file, which registers your own models or tasks",
        )
    options, rest = parser.parse_known_args(arguments)
    if options.command in ("train", "sweep"):
        options.overrides = train.parse_overrides(rest)
    elif rest:
        raise UserError(f"Unknown argument {rest[0]}. See vit-jax {options.command} --help.")
    return options


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return " ".join(str(error).splitlines())
