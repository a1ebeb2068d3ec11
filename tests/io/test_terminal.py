"""What reaches the terminal."""

import pytest
import torch

from nanorl.errors import UserError
from nanorl.io.terminal import one_line_errors


def test_running_out_of_memory_names_the_flags():
    with pytest.raises(SystemExit, match="--micro-tokens"), one_line_errors():
        torch.empty(2**58)


def test_an_error_is_one_line_but_keeps_the_spaces_of_what_it_quotes():
    with pytest.raises(SystemExit) as ended, one_line_errors():
        raise UserError("my  rows.csv has\n\n    the answer '    return x'\n")
    assert ended.value.code == "error: my  rows.csv has the answer '    return x'"
