"""`python -m mtnlg_eval.harness`: the stock `lm_eval` command, with the `mtnlg` model registered."""

from lm_eval.__main__ import cli_evaluate

import mtnlg_eval.model  # noqa: F401
from mtnlg.utils.cli import run_command

if __name__ == "__main__":
    run_command("lm_eval", cli_evaluate)
