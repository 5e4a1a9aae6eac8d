"""The real command, in processes that a test can use more than once or slow down."""

import re
import time

from click.testing import CliRunner

from ringlet._cli import main
from ringlet._finetune.reporter import Reporter


def one_after_another(commands):
    """The standard output of each. Most of a short command's time would go on importing transformers."""
    outputs = []
    for command in commands:
        result = CliRunner().invoke(main, command, catch_exceptions=False)
        # On a busy machine one may rightly say that it waits for the other. Nothing else may be warned of.
        warned = re.findall(r"(?m)ringlet:(?! still waiting for|.* has waited \d+ s for).*", result.stderr)
        assert result.exit_code == 0 and not warned, result.stderr
        outputs.append(result.stdout)
    return outputs


def unhurried(command, changes):
    """Pauses ever longer after each step, until the number of members has changed `changes` times."""
    report_step, counts = Reporter.step, []

    def step(reporter, report, steps):
        report_step(reporter, report, steps)
        if [report.members] != counts[-1:]:
            counts.append(report.members)
        time.sleep(report.step / 10 if len(counts) <= changes else 0)

    Reporter.step = step
    main(command, standalone_mode=False)
