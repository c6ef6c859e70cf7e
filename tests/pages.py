"""Running a page of the manual, and comparing what it prints with what it shows."""

import contextlib
import io
import os
import re

import matplotlib.pyplot as plt
import pytest

IS_REWRITING = bool(os.environ.get("SDEPROB_REWRITE"))
MANUAL = [pytest.mark.verify, pytest.mark.manual]
BLOCK = re.compile(
    r"```python\n(?P<code>.*?)```\n"
    r"(?:\n(?:<!-- within (?P<share>[\d.]+) -->\n)?```text\n(?P<shown>.*?)```\n)?"
    r"(?:\n!\[[^\]]*\]\((?P<picture>[^)]*)\))?",
    re.DOTALL,
)
_NUMBER = re.compile(r"(-?\d+(?:\.(\d*))?(?:e([-+]?\d+))?)")


def differences(printed, shown, share=0.02):
    """Words must be equal. Numbers may differ by that share, or by a unit of the last digit shown."""
    words = [_NUMBER.sub(" # ", one).split() for one in (printed, shown)]
    if words[0] != words[1]:
        return [(printed, shown)]
    pairs = zip(_NUMBER.findall(printed), _NUMBER.findall(shown), strict=True)
    return [
        (ours, theirs)
        for (ours, _, _), (theirs, decimals, power) in pairs
        if abs(float(ours) - float(theirs))
        > max(share * abs(float(theirs)), 1.01 * 10.0 ** (int(power or 0) - len(decimals)))
    ]


def run(page):
    """Gives all that it printed."""
    text, names, outputs = page.read_text(encoding="utf-8"), {"__name__": "snippet"}, []

    def checked(block):
        with contextlib.redirect_stdout(io.StringIO()) as stream:
            exec(block["code"], names)
        outputs.append(printed := re.sub(r" +\n", "\n", stream.getvalue()))
        if block["picture"]:
            assert plt.gcf().axes
            plt.savefig(page.parent / block["picture"] if IS_REWRITING else io.BytesIO(), dpi=110, bbox_inches="tight")
        plt.close("all")
        if block["shown"] is None:
            return block[0]
        assert printed
        assert IS_REWRITING or not differences(printed, block["shown"], float(block["share"] or 0.02))
        return text[block.start() : block.start("shown")] + printed + text[block.end("shown") : block.end()]

    rewritten = BLOCK.sub(checked, text)
    if IS_REWRITING:
        page.write_text(rewritten, encoding="utf-8")
    return "".join(outputs)
