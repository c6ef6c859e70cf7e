"""The `sdeprob` command."""

from sdeprob.cli.commands import main

__all__ = ["main"]
