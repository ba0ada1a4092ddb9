"""The command line. `app` has the commands, `options` the options that they share, and `inputs` opens their data.

`infeed plan` is `compare`, with `report` and `plot` for its output. `infeed show` is `show`, with `passages`.
"""

from infeed.cli.app import main

__all__ = ["main"]
