"""The command group, and the one place where an Error becomes a message and an exit status."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any

import click

from anyshard import __version__
from anyshard._cli import checking, converting, demo, inspecting, maintaining, resharding
from anyshard._cli.terminal import COULD_NOT_RUN, discard_output, error_text, exit_status, say
from anyshard._documents.manifest import VERSION
from anyshard._errors import Error, for_command


def _show_warning(shown: set[str], message: Warning | str, *_: Any, **__: Any) -> None:
    """Each only once, though several ranks' files may give the same."""
    if str(message) in shown:
        return
    shown.add(str(message))
    given = message.args[0] if isinstance(message, UserWarning) and message.args else message
    say(f"warning: {for_command(given) if isinstance(given, str) else given}", err=True)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            warnings.showwarning = partial(_show_warning, set())
            try:
                return super().invoke(ctx)
            except Error as error:
                say(f"error: {error_text(error)}", err=True)
                ctx.exit(exit_status(error))
            except (OSError, MemoryError) as error:
                if isinstance(error, BrokenPipeError):  # click ends quietly, as `| head` expects.
                    raise
                say(f"error: {str(error) or 'out of memory'}", err=True)
                discard_output()
                ctx.exit(COULD_NOT_RUN)
            except KeyboardInterrupt:
                say("interrupted", err=True)
                ctx.exit(COULD_NOT_RUN)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    commands=[
        demo.demo,
        inspecting.inspect,
        checking.validate,
        checking.verify,
        checking.diff,
        resharding.reshard,
        converting.import_,
        converting.export,
        converting.average,
        maintaining.copy,
        maintaining.materialize,
        maintaining.rebase,
        maintaining.gc,
    ],
)
@click.version_option(__version__, message=f"anyshard %(version)s, format {VERSION}")
def main() -> None:
    """Training checkpoints that load on any number of ranks.

    A checkpoint is a folder, or a URL that starts with s3://, gs:// or az://.

    Exit status: 0 fine, 1 invalid or different, 2 wrong usage or could not run.
    """
